"""The most jobs per second that a chip could do: counted work at its measured rates."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, takewhile
from operator import eq

import torch

from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.models.family import Family
from lensq.engine.options import EngineOptions
from lensq.engine.request import Prompt
from lensq.kernels.reference import Kernels


@dataclass(frozen=True)
class Chip:
    flops: float  # of a large matmul
    bandwidth: float  # bytes read and written by a large copy, each second
    itemsize: int = 2  # bytes, of the dtype of that matmul and of the KV cache


def measure_chip(device: str, dtype: str = "auto") -> Chip:
    """The matmul is torch's or lensq's, whichever is faster."""
    runtime = RuntimeConfig.choose(EngineOptions(device, dtype))
    side = 8192 if runtime.device.type == "cuda" else 1536
    a, b = torch.randn(2, side, side, device=runtime.device, dtype=runtime.dtype)
    source, target = torch.ones(2, 32 * side**2, device=runtime.device, dtype=torch.uint8)
    matmuls = (Kernels().linear(b), runtime.kernels.linear(b))
    return Chip(
        flops=2 * side**3 / min(best_seconds(partial(matmul, a)) for matmul in matmuls),
        bandwidth=2 * source.nbytes / best_seconds(lambda: target.copy_(source)),
        itemsize=runtime.dtype.itemsize,
    )


def least_seconds(family: Family, prompts: list[Prompt], answer: float, chip: Chip) -> float:
    """A job's arithmetic, or its reads of the KV cache, whichever takes longer.

    `answer` is its tokens. An image or a prefix that the prompts share counts once.
    """
    tower, decoder = family.tower, family.decoder
    layers, heads, mlp = (
        len(decoder.blocks),
        decoder.blocks[0].mixer,
        decoder.blocks[0].feed_forward,
    )
    queries, keys = heads.heads * heads.head_size, heads.kv_heads * heads.head_size
    per_token = 2 * decoder.width * (2 * queries + 2 * keys + 3 * mlp.inner)
    per_patch = 8 * tower.width**2 + (4 if tower.activation else 6) * tower.width * tower.inner
    crops = {span.digest: span.pixels.size for prompt in prompts for span in prompt.spans}
    patches = [size // (3 * tower.patch**2) for size in crops.values()]
    flops: float = tower.layers * sum(n * (per_patch + 4 * tower.width * n) for n in patches)
    read = 0.0
    for shared, length in _shared_prefixes(prompts):
        end = length + answer - 1
        attention = 2 * queries * (end**2 - shared**2)
        flops += layers * ((end - shared) * per_token + attention)
        flops += answer * 2 * decoder.width * decoder.vocabulary
        read += (answer - 1) * (end - shared - answer / 2) * layers * 2 * keys
    seconds: float = max(flops / chip.flops, read * chip.itemsize / chip.bandwidth)
    return seconds / len(prompts)


def _shared_prefixes(prompts: list[Prompt]) -> list[tuple[int, int]]:
    """For each prompt: how many tokens it shares with one before it, and its length."""
    rows = []
    for prompt in prompts:
        digests = {span.start: span.digest for span in prompt.spans}
        rows.append([(x, digests.get(n, b"")) for n, x in enumerate(prompt.token_ids)])
    return [
        (len(list(takewhile(bool, map(eq, before, row)))), len(row))
        for before, row in pairwise([[], *sorted(rows)])
    ]


def best_seconds(run: Callable[[], torch.Tensor], repeats: int = 10) -> float:
    """The best of a few rounds. Reading an element back waits for the device."""
    rounds = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            result = run()
        result.view(-1)[0].item()
        rounds.append((time.perf_counter() - started) / repeats)
    return min(rounds)
