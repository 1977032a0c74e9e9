"""The most jobs per second that a chip could do: counted work at its measured rates."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.workloads import TOKENS
from lensq.engine.models.family import Family
from lensq.engine.request import Prompt


@dataclass(frozen=True)
class Chip:
    flops: float  # of a large bfloat16 product
    bandwidth: float  # bytes read and written by a large copy, each second


def measure_chip(device: torch.device) -> Chip:
    side = 8192 if device.type == "cuda" else 1024
    a, b = torch.randn(2, side, side, device=device, dtype=torch.bfloat16)
    source, target = torch.ones(2, 8 * side**2, device=device, dtype=torch.uint8)
    return Chip(
        flops=2 * side**3 / _seconds(lambda: torch.nn.functional.linear(a, b)[0]),
        bandwidth=2 * source.nbytes / _seconds(lambda: target.copy_(source)),
    )


def least_seconds(family: Family, prompt: Prompt, chip: Chip) -> float:
    """One job's arithmetic, or its reads of the KV cache, whichever takes longer."""
    tower, decoder = family.tower, family.decoder
    patches = tower.side**2
    per_patch = 8 * tower.width**2 + 4 * tower.width * (tower.inner + patches)
    tokens = len(prompt.token_ids) + TOKENS - 1
    queries, keys = decoder.heads * decoder.head_size, decoder.kv_heads * decoder.head_size
    per_token = (
        2 * decoder.width * (2 * queries + 2 * keys + 3 * decoder.inner) + 2 * queries * tokens
    )
    flops = (
        len(prompt.spans) * patches * tower.layers * per_patch
        + tokens * decoder.layers * per_token
        + TOKENS * 2 * decoder.width * decoder.vocabulary
    )
    read = (
        (TOKENS - 1) * (tokens - TOKENS / 2) * decoder.layers * 2 * keys * torch.bfloat16.itemsize
    )
    return max(flops / chip.flops, read / chip.bandwidth)


def _seconds(run: Callable[[], torch.Tensor], repeats: int = 20) -> float:
    """The best of a few rounds. Reading an element back waits for the device."""
    rounds = []
    for _ in range(4):
        started = time.perf_counter()
        for _ in range(repeats):
            result = run()
        result[0].item()
        rounds.append((time.perf_counter() - started) / repeats)
    return min(rounds)
