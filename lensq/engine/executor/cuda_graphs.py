"""Decode steps replayed from CUDA graphs, over static buffers padded to a few sizes."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from lensq.engine.executor.step_inputs import StepInputs
from lensq.kernels.layout import NO_SLOT
from lensq.kernels.shared_prefixes import COLUMNS

Replay = Callable[[], object]
Capture = Callable[[Replay], Replay]

SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 4096, 32))  # in rows


def cuda_capture() -> Capture:
    """The only part that needs a GPU. Its graphs share one pool, since they never run together."""
    pool = torch.cuda.graph_pool_handle()

    def capture(run: Replay) -> Replay:
        run()  # kernels cannot compile during a capture
        graph = torch.cuda.CUDAGraph()
        # The outer block restores the stream, which torch 2.11 does not after a failed capture.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(graph, pool=pool):
            run()
        return graph.replay

    return capture


class DecodeGraphs:
    def __init__(
        self, forward: Callable[[StepInputs], Tensor], buffers: StepInputs, capture: Capture
    ) -> None:
        """`buffers` is a padding step with room for the most rows and the longest sequence.

        Each size has a graph with groups and one without, so a step that has none pays nothing.
        """
        most = buffers.metadata.decodes
        self._buffers = buffers
        self._shared_prefixes = buffers.token_ids.new_zeros(most, COLUMNS)
        self._hidden = forward(buffers)
        self._sizes = [size for size in SIZES if size < most] + [most]
        self._replays = {
            (size, shared_prefixes is not None): capture(
                partial(_run, forward, buffers.first(size, shared_prefixes), self._hidden[:size])
            )
            for size in reversed(self._sizes)  # the smaller ones then fit in the largest's memory
            for shared_prefixes in ((self._shared_prefixes, None) if size > 1 else (None,))
        }

    def __call__(self, inputs: StepInputs) -> Tensor:
        """The result is good until the next call."""
        count, width = inputs.metadata.block_tables.shape
        size = self._sizes[bisect_left(self._sizes, count)]
        metadata = self._buffers.metadata
        self._buffers.token_ids[:count] = inputs.token_ids
        self._buffers.positions[:count] = inputs.positions
        metadata.block_tables[:count, :width] = inputs.metadata.block_tables
        metadata.context_lengths[:count] = inputs.metadata.context_lengths
        metadata.slots[:count] = inputs.metadata.slots
        metadata.context_lengths[count:size].fill_(0)
        metadata.slots[count:size].fill_(NO_SLOT)
        if (shared_prefixes := inputs.metadata.shared_prefixes) is not None:
            self._shared_prefixes[:count] = shared_prefixes
            self._shared_prefixes[count:size].fill_(0)
        self._replays[size, shared_prefixes is not None]()
        return self._hidden[:count]


def _run(forward: Callable[[StepInputs], Tensor], inputs: StepInputs, hidden: Tensor) -> None:
    hidden.copy_(forward(inputs))
