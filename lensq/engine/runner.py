"""Run a plan through the model."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lensq.engine.decode_graphs import DecodeGraphs
from lensq.engine.encoder_cache import EncoderCache, Wanted
from lensq.engine.hardware import Hardware
from lensq.engine.models.decoder import Decoder, ImageRows
from lensq.engine.scheduler import Plan
from lensq.engine.step_inputs import StepInputs
from lensq.kernels.blocks import blocks_for
from lensq.kernels.huge_pages import Slabs
from lensq.kernels.transfers import upload


class Runner:
    def __init__(
        self, decoder: Decoder, images: EncoderCache, hardware: Hardware, blocks: int
    ) -> None:
        self.images = images
        self._decoder, self._device = decoder, hardware.device
        shape = decoder.config.cache_shape(blocks)
        if self._device.type == "cpu":
            self._cache = Slabs().empty(shape, hardware.dtype)
        else:
            self._cache = torch.empty(shape, dtype=hardware.dtype, device=self._device)
        self._forward = partial(_forward, decoder, self._cache)
        self._graphs = None
        if hardware.capture:
            width = min(blocks, blocks_for(decoder.config.context))
            buffers = StepInputs.padding(hardware.step_sequences, width, self._device)
            self._graphs = DecodeGraphs(self._forward, buffers, hardware.capture)

    def run(self, plan: Plan, sampled: Tensor | None) -> Tensor:
        """Queue a step, and return the logits after each stretch: [stretches, vocabulary].

        `sampled` has the tokens of the step before, which the host may not have read yet.
        """
        images = self._image_rows(plan)
        inputs = StepInputs.of(plan, self._device, sampled)
        if self._graphs and not images and inputs.pages.longest_query == 1:
            return self._graphs(inputs)
        return self._forward(inputs, images)

    def _image_rows(self, plan: Plan) -> ImageRows | None:
        """Exactly the encoder rows that the plan covers, and where in the step they go."""
        wanted, targets = [], list[int]()
        offset = 0
        for stretch in plan:
            for span in stretch.sequence.spans_in(stretch.start, stretch.end):
                start, end = max(span.start, stretch.start), min(span.end, stretch.end)
                tenant = stretch.sequence.request.tenant
                wanted.append(Wanted(tenant, span, start - span.start, end - span.start))
                targets += range(offset + start - stretch.start, offset + end - stretch.start)
            offset += stretch.length
        if not (found := self.images.rows(wanted)):
            return None
        return ImageRows(
            targets=upload(np.array(targets), self._device),
            levels=torch.cat(found).view(len(targets), -1, self._decoder.config.width),
        )


def _forward(
    decoder: Decoder, cache: Tensor, inputs: StepInputs, images: ImageRows | None = None
) -> Tensor:
    return decoder(inputs.token_ids, inputs.places, inputs.pages, cache, images)
