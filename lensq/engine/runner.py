"""Run a plan through the model."""

from functools import partial

import torch
from torch import Tensor

from lensq.engine.decode_graphs import DecodeGraphs
from lensq.engine.encoder_cache import EncoderCache
from lensq.engine.hardware import Hardware
from lensq.engine.models.decoder import Decoder
from lensq.engine.scheduler import Plan
from lensq.engine.step_inputs import StepInputs
from lensq.kernels.blocks import blocks_for


class Runner:
    def __init__(
        self, decoder: Decoder, images: EncoderCache, hardware: Hardware, blocks: int
    ) -> None:
        self.images = images
        self._decoder, self._device = decoder, hardware.device
        self._cache = torch.empty(
            decoder.config.cache_shape(blocks), dtype=hardware.dtype, device=hardware.device
        )
        self._decode = partial(_forward_text, decoder, self._cache)
        self._graphs = None
        if hardware.capture:
            width = min(blocks, blocks_for(decoder.config.context))
            buffers = StepInputs.padding(hardware.step_sequences, width, self._device)
            self._graphs = DecodeGraphs(self._decode, buffers, hardware.capture)

    def run(self, plan: Plan) -> Tensor:
        """The logits after each stretch: [stretches, vocabulary]."""
        inputs = StepInputs.of(plan, self._device)
        targets, rows = self._image_rows(plan)
        if rows:
            x = self._decoder.embed(inputs.token_ids)
            x[torch.tensor(targets).to(self._device, non_blocking=True)] = torch.cat(rows)
            return self._decoder.forward(x, inputs.positions, self._cache, inputs.pages)
        if self._graphs and inputs.pages.longest_query == 1:
            return self._graphs(inputs)
        return self._decode(inputs)

    def _image_rows(self, plan: Plan) -> tuple[list[int], list[Tensor]]:
        """Exactly the encoder rows that the plan covers, and where in the step they go."""
        wanted, cuts, targets = [], [], list[int]()
        offset = 0
        for stretch in plan:
            for span in stretch.sequence.spans_in(stretch.start, stretch.end):
                start, end = max(span.start, stretch.start), min(span.end, stretch.end)
                wanted.append((stretch.sequence.request.tenant, span))
                cuts.append(slice(start - span.start, end - span.start))
                targets += range(offset + start - stretch.start, offset + end - stretch.start)
            offset += stretch.length
        found = self.images.rows(wanted)
        return targets, [rows[cut] for rows, cut in zip(found, cuts, strict=True)]


def _forward_text(decoder: Decoder, cache: Tensor, inputs: StepInputs) -> Tensor:
    return decoder.forward(decoder.embed(inputs.token_ids), inputs.positions, cache, inputs.pages)
