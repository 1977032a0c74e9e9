"""Where an engine runs, and within what bounds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class EngineOptions:
    """`None` and "auto" mean: choose by the device."""

    device: str = "auto"  # "cpu", "cuda" or "cuda:N"
    dtype: str = "auto"  # "float32", "bfloat16" or "float16"
    kernels: str = "auto"  # "reference", "cpu" or "triton"
    quantize: str | None = None  # "int8" on a CPU, "fp8" on a GPU; None leaves matmuls exact
    kv_cache_bytes: int | None = None
    memory_share: float = 1  # of the host's free memory, which engines on a CPU may share
    encoder_cache_bytes: int = 256 * 2**20
    step_tokens: int | None = None  # the most tokens that one step computes
    step_sequences: int | None = None  # the most sequences that run together
    drafts: bool = True  # speculative decoding
