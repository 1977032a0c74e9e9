"""Everything that is chosen once by device: precision, kernels and the size of a step."""

import os
from dataclasses import dataclass
from typing import Self

import torch

from lensq.engine.executor.cuda_graphs import Capture, cuda_capture
from lensq.engine.options import EngineOptions
from lensq.engine.request import ModelError
from lensq.kernels.reference import Kernels

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
QUANTIZATIONS = {
    "int8": ("a CPU with AVX-512 VNNI", ("bfloat16", "float32")),
    "fp8": ("a GPU of compute capability 9.0 or more, or 8.9 with torch 2.12", ("bfloat16",)),
}
MIB = 2**20
GPU_ADMIT_SHARE, GPU_STEP_COST = 1 / 8, 256
SMALL_CARD = 32 * 2**30  # bytes; on less, smaller steps leave more for the KV cache


@dataclass(frozen=True)
class RuntimeConfig:
    device: torch.device
    dtype: torch.dtype
    kernels: Kernels
    step_tokens: int
    step_sequences: int
    pack_bytes: int  # pixels that go through the tower together; a CPU wants them in its cache
    capture: Capture | None  # how decode steps become graphs, if they do
    overlap: bool  # whether a step is queued before the one before it is read
    admit_share: float  # of the seats, which must be free before more sequences start
    step_cost: int  # reading the weights once takes as long as computing this many tokens
    fallbacks: tuple[str, ...] = ()  # parts that failed their check, and run as plain PyTorch

    @classmethod
    def choose(cls, options: EngineOptions, stored_dtype: str | None = None) -> Self:
        device = find_device(options.device)
        gpu = device.type == "cuda"
        step_tokens, pack_bytes = 512, MIB
        if gpu:
            # Memory that one tensor frees can then serve any other, whatever its size.
            if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
                torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
            torch.cuda.set_device(device)
            small = torch.cuda.get_device_properties(device).total_memory < SMALL_CARD
            step_tokens, pack_bytes = (2048, 8 * MIB) if small else (8192, 32 * MIB)
            if torch.cuda.get_device_capability() < (8, 0):
                raise ModelError(
                    f"{torch.cuda.get_device_name()} is older than compute capability 8.0, "
                    "which the GPU kernels need; choose the device cpu"
                )
        name = ("triton" if gpu else "cpu") if options.kernels == "auto" else options.kernels
        kernels = _kernels(name)
        dtype = _dtype(options.dtype, device, None if options.quantize else stored_dtype)
        _require_quantization(options.quantize, kernels, device, dtype)
        kernels.quantize = options.quantize
        graphs = gpu and name == "triton"
        return cls(
            device=device,
            dtype=dtype,
            kernels=kernels,
            step_tokens=options.step_tokens or step_tokens,
            step_sequences=options.step_sequences or (256 if gpu else 64),
            pack_bytes=pack_bytes,
            capture=cuda_capture() if graphs else None,
            overlap=graphs,
            admit_share=GPU_ADMIT_SHARE if graphs else 0,
            step_cost=(GPU_STEP_COST if gpu else 32 // dtype.itemsize) if options.drafts else 0,
        )

    @property
    def step_rows(self) -> int:
        """The most tokens that a step samples, or that a graph holds. Drafts may double a step."""
        return 2 * self.step_sequences

    @property
    def precision(self) -> str:
        """Such as "bfloat16" or "bfloat16+int8". Answers differ where this does."""
        return "+".join(
            filter(None, [str(self.dtype).removeprefix("torch."), self.kernels.quantize])
        )


def find_device(name: str) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    known = {"auto": "cuda:0" if gpus else "cpu", "cpu": "cpu"}
    known |= {"cuda": "cuda:0"} if gpus else {}
    known |= {f"cuda:{n}": f"cuda:{n}" for n in range(gpus)}
    if name not in known:
        raise ModelError(f"there is no device {name} here; choose from {', '.join(known)}")
    return torch.device(known[name])


def _dtype(name: str, device: torch.device, stored: str | None) -> torch.dtype:
    """By default, 16 bits where the chip has instructions for them."""
    if name in DTYPES:
        return DTYPES[name]
    if name != "auto":
        raise ModelError(f"there is no dtype {name}; choose from auto, {', '.join(DTYPES)}")
    if device.type == "cuda":
        return torch.float16 if stored == "float16" else torch.bfloat16
    from lensq.kernels.cpu.simd import HAS_BFLOAT16

    return torch.bfloat16 if HAS_BFLOAT16 else torch.float32


def _require_quantization(
    name: str | None, kernels: Kernels, device: torch.device, dtype: torch.dtype
) -> None:
    if name is None:
        return
    if name not in QUANTIZATIONS:
        raise ModelError(f"there is no quantization {name}; choose from {', '.join(QUANTIZATIONS)}")
    needs, dtypes = QUANTIZATIONS[name]
    if name not in kernels.quantizations:
        raise ModelError(f"the device {device} cannot quantize to {name}, which needs {needs}")
    if dtype not in [DTYPES[x] for x in dtypes]:
        raise ModelError(f"{name} needs the dtype {' or '.join(dtypes)}")


def _kernels(name: str) -> Kernels:
    # Imported on demand: a GPU host need not have Numba, nor a CPU host Triton.
    if name == "triton":
        from lensq.kernels.triton.backend import TritonKernels

        return TritonKernels()
    if name == "cpu":
        from lensq.kernels.cpu.backend import CpuKernels

        return CpuKernels()
    if name != "reference":
        raise ModelError(f"there are no kernels {name}; choose from auto, reference, cpu, triton")
    return Kernels()
