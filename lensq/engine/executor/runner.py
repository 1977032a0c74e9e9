"""Run a plan through the model."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from lensq.engine.core.scheduler import SchedulerOutput
from lensq.engine.executor.cuda_graphs import DecodeGraphs
from lensq.engine.executor.encoder_cache import EncoderCache, Wanted
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.layers.decoder import Decoder, ImageRows
from lensq.kernels.blocks import blocks_for
from lensq.kernels.huge_pages import Slabs
from lensq.kernels.transfers import upload


class Runner:
    def __init__(
        self, decoder: Decoder, images: EncoderCache, runtime: RuntimeConfig, blocks: int
    ) -> None:
        self.images = images
        self._decoder, self._device = decoder, runtime.device
        shape = decoder.config.cache_shape(blocks)
        if self._device.type == "cpu":
            self._cache = Slabs().empty(shape, runtime.dtype)
        else:
            self._cache = torch.empty(shape, dtype=runtime.dtype, device=self._device)
        self._forward = partial(_forward, decoder, self._cache)
        self._graphs = None
        if runtime.capture:
            width = min(blocks, blocks_for(decoder.config.context))
            buffers = StepInputs.padding(runtime.step_sequences, width, self._device)
            self._graphs = DecodeGraphs(self._forward, buffers, runtime.capture)

    def run(self, plan: SchedulerOutput, sampled: Tensor | None) -> Tensor:
        """Queue a step, and return each sequence's last logits: [sequences, vocabulary].

        `sampled` has the tokens of the step before, which the host may not have read yet.
        """
        images = self._image_rows(plan)
        inputs = StepInputs.of(plan, self._device, sampled)
        if self._graphs and not images and inputs.metadata.longest_query == 1:
            return self._graphs(inputs)
        return self._forward(inputs, images)

    def _image_rows(self, plan: SchedulerOutput) -> ImageRows | None:
        """Exactly the encoder rows that the plan covers, and where in the step they go."""
        wanted, targets = [], list[int]()
        offset = 0
        for scheduled in plan:
            for span in scheduled.sequence.spans_in(scheduled.start, scheduled.end):
                start, end = max(span.start, scheduled.start), min(span.end, scheduled.end)
                tenant = scheduled.sequence.request.tenant
                wanted.append(Wanted(tenant, span, start - span.start, end - span.start))
                targets += range(offset + start - scheduled.start, offset + end - scheduled.start)
            offset += scheduled.length
        if not (found := self.images.rows(wanted)):
            return None
        return ImageRows(
            targets=upload(np.array(targets), self._device),
            levels=torch.cat(found).view(len(targets), -1, self._decoder.config.width),
        )


def _forward(
    decoder: Decoder, cache: Tensor, inputs: StepInputs, images: ImageRows | None = None
) -> Tensor:
    return decoder(inputs.token_ids, inputs.positions, inputs.metadata, cache, images)
