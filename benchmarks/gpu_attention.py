"""Attention beside PyTorch's own, and how near decodes come to the bandwidth of a copy.

PyTorch gets the same lengths in contiguous tensors, which is its best case, and picks its backend.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.limit import Chip, best_seconds
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor.cuda_graphs import cuda_capture
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.layout import AttentionMetadata, Segments
from lensq.kernels.shared_prefixes import prefix_table

BLOCKS, SHARED_BLOCKS = 64, 48  # about a rubric job's context, and its instruction
PROMPTS = 8  # in a prefill, and crops in the tower
LAYERS = 4  # that decodes read in turn, as in a step, so that none stays in the chip's cache
TARGET = 0.8


def time_attention(checkpoint: Checkpoint, device: str, chip: Chip) -> str:
    """Only the bytes that must be read count, so a shared prefix counts once."""
    timer = _Timer(checkpoint, device)
    tower, prefill, (apart, theirs, ungrouped, grouped) = (
        timer.tower(),
        timer.prefill(),
        timer.decode(),
    )
    copied = LAYERS * timer.cache_bytes / chip.bandwidth
    distinct = 1 - SHARED_BLOCKS / BLOCKS * (1 - 1 / timer.sequences)
    return (
        f"attention's speed over PyTorch's: tower {tower:.2f}, prefill {prefill:.2f}, "
        f"decode {theirs / apart:.2f}\n"
        f"decodes read at {copied / apart:.0%} of copy bandwidth (target {TARGET:.0%}); "
        f"with a shared prefix at {copied * distinct / grouped:.0%}, "
        f"{ungrouped / grouped:.2f} times as fast as without groups"
    )


class _Timer:
    def __init__(self, checkpoint: Checkpoint, device: str) -> None:
        self._runtime = runtime = RuntimeConfig.choose(EngineOptions(device, "bfloat16"))
        family = family_of(checkpoint)
        self._tower, self._mixer = family.tower, family.decoder.blocks[0].mixer
        self._draw = partial(torch.randn, device=runtime.device, dtype=runtime.dtype)
        self._length, self.sequences = BLOCKS * BLOCK_TOKENS, runtime.step_sequences
        self._cache = self._draw(self._mixer.cache_spec.shape(self.sequences * BLOCKS))
        self.cache_bytes = self._cache.nbytes

    def tower(self) -> float:
        """How many times as fast as PyTorch's."""
        qkv = self._draw(PROMPTS * self._length, 3, self._tower.heads, self._tower.head_size)
        segments = Segments.of((self._length,) * PROMPTS, qkv.device)
        batched = qkv.unflatten(0, (PROMPTS, -1)).permute(2, 0, 3, 1, 4).contiguous()
        queries, keys, values = qkv.unbind(1)
        ours = partial(self._runtime.kernels.tower_attention, queries, keys, values, segments)
        theirs = partial(F.scaled_dot_product_attention, *batched)
        return self._seconds(theirs) / self._seconds(ours)

    def prefill(self) -> float:
        """How many times as fast as PyTorch's."""
        metadata = self._metadata(PROMPTS)
        starts = metadata.query_starts * self._length
        metadata = replace(metadata, query_starts=starts, decodes=0, longest_query=self._length)
        ours = self._paged(metadata, PROMPTS * self._length, [self._cache])
        return self._plain(PROMPTS, self._length, [self._cache]) / ours

    def decode(self) -> tuple[float, float, float, float]:
        """Seconds for ours and for PyTorch's; then with a shared prefix, ungrouped and grouped."""
        layers = [self._cache, *(self._cache.clone() for _ in range(LAYERS - 1))]
        count, metadata = self.sequences, self._metadata(self.sequences)
        apart, theirs = self._paged(metadata, count, layers), self._plain(count, 1, layers)
        metadata.block_tables[1:, :SHARED_BLOCKS] = metadata.block_tables[0, :SHARED_BLOCKS]
        rows = torch.from_numpy(prefix_table([(SHARED_BLOCKS, [*range(count)])], count))
        grouped = replace(metadata, shared_prefixes=rows.to(self._runtime.device))
        ungrouped = self._paged(metadata, count, layers)
        return apart, theirs, ungrouped, self._paged(grouped, count, layers)

    def _metadata(self, sequences: int) -> AttentionMetadata:
        metadata = StepInputs.padding(sequences, BLOCKS, self._runtime.device).metadata
        metadata.context_lengths.fill_(self._length)
        metadata.block_tables.copy_(torch.randperm(sequences * BLOCKS).view(sequences, BLOCKS))
        return metadata

    def _paged(self, metadata: AttentionMetadata, tokens: int, layers: list[Tensor]) -> float:
        queries = self._draw(tokens, self._mixer.heads, self._mixer.head_size)
        attend = self._runtime.kernels.paged_attention
        return self._seconds(lambda: [attend(queries, cache, metadata) for cache in layers])

    def _plain(self, sequences: int, tokens: int, layers: list[Tensor]) -> float:
        mixer = self._mixer
        queries = self._draw(sequences, mixer.heads, tokens, mixer.head_size)
        shape = 2, -1, mixer.kv_heads, self._length, mixer.head_size
        pairs = [cache.view(shape)[:, :sequences] for cache in layers]
        attend = partial(F.scaled_dot_product_attention, is_causal=tokens > 1, enable_gqa=True)
        return self._seconds(lambda: [attend(queries, *pair) for pair in pairs])

    def _seconds(self, attend: Callable[[], object]) -> float:
        """On a GPU it is a graph with a pool of its own, so that launches cost nothing."""
        replay = cuda_capture()(attend) if self._runtime.capture else attend

        def run() -> Tensor:
            replay()
            return self._cache

        return best_seconds(run, repeats=10 if self._runtime.capture else 1)
