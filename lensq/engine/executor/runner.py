"""Run plans through the model. Only `collect` waits for the device.

A step is `submit`, `sample` and `collect`. The next step may be submitted before `collect`.
"""

from bisect import bisect_right
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lensq.engine.core.plan import SHORT_CHUNK, Plan
from lensq.engine.executor.cuda_graphs import DecodeGraphs
from lensq.engine.executor.encoder_cache import EncoderCache, Wanted
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.step_inputs import Feedback, StepInputs
from lensq.engine.layers.decoder import Decoder, ImageRows
from lensq.engine.request import Sampling
from lensq.engine.sampling.logits_processors import LogitsControls
from lensq.engine.sampling.sampler import SampledToken, SamplerOutput
from lensq.kernels.huge_pages import Slabs
from lensq.kernels.transfers import upload

NO_DRAFT = -1


class SampleRow(NamedTuple):
    """A token to choose. A sequence's rows follow each other, and only its last checks no draft."""

    scheduled: int  # its sequence's place in the plan
    depth: int  # how many drafts come before it
    draft: int  # the guess at it
    sampling: Sampling
    draw: float
    controls: LogitsControls | None


class Runner:
    def __init__(
        self, decoder: Decoder, images: EncoderCache, runtime: RuntimeConfig, blocks: int
    ) -> None:
        self.images = images
        self._decoder, self._runtime, self._device = decoder, runtime, runtime.device
        empty = Slabs().empty if self._device.type == "cpu" else self._empty
        self._caches = [empty(x.shape(blocks), runtime.dtype) for x in decoder.config.cache_specs]
        self.forward = partial(_forward, decoder, self._caches)
        self.graphs: DecodeGraphs | None = None  # set once they have passed their check
        self._hidden, self._last_rows = torch.empty(0), list[int]()
        self._choices: SamplerOutput | None = None
        self._feedback: Feedback | None = None

    def submit(self, plan: Plan) -> None:
        """Queue the forward pass. Pending tokens come from the step that was last sampled."""
        images = self._image_rows(plan)
        replays = self.graphs and not images
        if replays and sum(scheduled.length for scheduled in plan) <= self._runtime.step_rows:
            short = len(plan)
        else:
            short = bisect_right(plan, SHORT_CHUNK, key=lambda x: len(x.token_ids))
            replays = False
        inputs, self._last_rows = StepInputs.of(plan, short, self._device, self._feedback)
        self._hidden = (
            self.graphs(inputs) if self.graphs and replays else self.forward(inputs, images)
        )

    def sample(self, rows: list[SampleRow]) -> None:
        """Queue the choice of tokens for the step that was last submitted."""
        _, _, drafts, settings, draws, controls = zip(*rows, strict=True)
        controlled = {n: own for n, own in enumerate(controls) if own}
        self._choices = SamplerOutput(self.logits(rows), [*settings], [*draws], controlled)
        if self._runtime.overlap:
            self._feedback = verify_drafts(self._choices.token_ids, np.array(drafts))

    def logits(self, rows: list[SampleRow]) -> Tensor:
        wanted = np.array([self._last_rows[row.scheduled] + row.depth for row in rows])
        return self._decoder.head(self._hidden.index_select(0, upload(wanted, self._device)))

    def collect(self) -> list[SampledToken | None]:
        """A token for each row that was last sampled, or None where its logits overflowed."""
        choices, self._choices, self._feedback = self._choices, None, None
        return choices.read() if choices else []

    def _empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self._device)

    def _image_rows(self, plan: Plan) -> ImageRows | None:
        """Exactly the encoder rows that the plan covers, and where in the step they go."""
        if not any(scheduled.spans for scheduled in plan):
            return None
        wanted, targets = [], list[int]()
        offset = 0
        for scheduled in plan:
            first, stop = scheduled.start, scheduled.start + scheduled.length
            for span in scheduled.spans:
                start, end = max(span.start, first), min(span.end, stop)
                wanted.append(Wanted(scheduled.tenant, span, start - span.start, end - span.start))
                targets += range(offset + start - first, offset + end - first)
            offset += scheduled.length
        found = torch.cat(self.images.rows(wanted))
        return ImageRows(
            targets=upload(np.array(targets), self._device),
            levels=found.view(len(targets), -1, self._decoder.config.width),
        )


def _forward(
    decoder: Decoder, caches: list[Tensor], inputs: StepInputs, images: ImageRows | None = None
) -> Tensor:
    return decoder(inputs.token_ids, inputs.positions, inputs.metadata, caches, images)


def verify_drafts(token_ids: Tensor, drafts: np.ndarray) -> Feedback:
    """On the device, find each sequence's first row whose token differs from its draft."""
    lasts = np.flatnonzero(drafts == NO_DRAFT)
    if len(lasts) == len(drafts):
        return Feedback(token_ids)
    firsts = np.concatenate([[0], lasts[:-1] + 1])
    placed = upload(np.concatenate([drafts, firsts, lasts]), token_ids.device)
    guesses, first_rows, last_rows = placed.split([len(drafts), len(lasts), len(lasts)])
    differs = (token_ids != guesses).long()
    so_far = differs.cumsum(0)
    stops = torch.searchsorted(so_far, (so_far - differs)[first_rows] + 1)
    return Feedback(token_ids[stops], last_rows - stops, int((lasts - firsts).max()))
