"""How near decode attention comes to the bandwidth of a copy."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.limit import Chip, best_seconds
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions
from lensq.kernels.blocks import BLOCK_TOKENS
from lensq.kernels.layout import AttentionMetadata
from lensq.kernels.shared_prefixes import prefix_table

BLOCKS, SHARED_BLOCKS = 64, 48  # about a rubric job's context, and its instruction
TARGET = 0.8


def time_decode_attention(checkpoint: Checkpoint, device: str, chip: Chip) -> str:
    """For a full step. Only the bytes that must be read count, so a shared prefix counts once."""
    runtime = RuntimeConfig.choose(EngineOptions(device, "bfloat16"))
    mixer, sequences = family_of(checkpoint).decoder.blocks[0].mixer, runtime.step_sequences
    draw = partial(torch.randn, device=runtime.device, dtype=runtime.dtype)
    cache = draw(mixer.cache_spec.shape(sequences * BLOCKS))
    queries = draw(sequences, mixer.heads, mixer.head_size)
    # Several layers in turn, as in a step, so that none stays in the chip's cache.
    layers = [cache, *(cache.clone() for _ in range(3))]

    def seconds(metadata: AttentionMetadata) -> float:
        def attend() -> None:
            for layer in layers:
                runtime.kernels.paged_attention(queries, layer, metadata)

        replay = runtime.capture(attend) if runtime.capture else attend

        def run() -> Tensor:
            replay()
            return queries

        return best_seconds(run, repeats=10 if runtime.capture else 1) / len(layers)

    metadata = StepInputs.padding(sequences, BLOCKS, runtime.device).metadata
    metadata.context_lengths.fill_(BLOCKS * BLOCK_TOKENS)
    metadata.block_tables.copy_(torch.randperm(sequences * BLOCKS).view(sequences, BLOCKS))
    apart = seconds(metadata)
    metadata.block_tables[1:, :SHARED_BLOCKS] = metadata.block_tables[0, :SHARED_BLOCKS]
    rows = torch.from_numpy(prefix_table([(SHARED_BLOCKS, [*range(sequences)])], sequences))
    ungrouped, grouped = (
        seconds(metadata),
        seconds(replace(metadata, shared_prefixes=rows.to(runtime.device))),
    )
    copied = cache.nbytes / chip.bandwidth
    distinct = 1 - SHARED_BLOCKS / BLOCKS * (1 - 1 / sequences)
    return (
        f"decode attention reads at {copied / apart:.0%} of copy bandwidth (target {TARGET:.0%}); "
        f"with a shared prefix at {copied * distinct / grouped:.0%}, "
        f"{ungrouped / grouped:.2f} times as fast as without groups"
    )
