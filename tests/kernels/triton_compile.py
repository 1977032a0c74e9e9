"""Compile what `TritonKernels` launches for a chip that is not here.

`python -m tests.kernels.triton_compile 90 float16` prints a JSON line for each kernel compiled.
With `largest` after it, each kernel is built only at the size that needs the most of a chip.
The real launch code runs off the device, and Triton's own launcher derives each specialisation and
hands it to `triton.compile`. Only the driver, which names the target, and the launch are replaced.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import product

import torch
import triton
from triton.backends.compiler import GPUTarget

from lensq.kernels.awq import AwqWeight
from lensq.kernels.blocks import AWQ_GROUP_SIZES
from lensq.kernels.check import Cases, Shapes
from lensq.kernels.triton.backend import TritonKernels
from lensq.kernels.triton.tiles import AWQ_ROWS, Chip

DECODERS = (
    Shapes(width=576, inner=1536, heads=9, kv_heads=3, head_size=64, tower_width=768),
    Shapes(width=3072, inner=8192, heads=32, kv_heads=32, head_size=96, tower_width=1024),
    Shapes(width=3584, inner=18944, heads=28, kv_heads=4, head_size=128, tower_width=1152),
)
TOWERS = tuple(Shapes(tower_heads=16, tower_head_size=size) for size in (64, 72, 80, 96, 128))
MODELS = {
    "linear": (Shapes(width=8, inner=1024),),
    "fp8_linear": (Shapes(width=1152, inner=1024),),
    "add_rms_norm": DECODERS[2:],
    "add_layer_norm": DECODERS[2:],
    "gated_silu": DECODERS[2:],
    "norm_heads": DECODERS,
    "rope_and_store": DECODERS,
    "paged_attention": DECODERS,
    "grouped_attention": DECODERS,
    "tower_rope": TOWERS[:3],
    "tower_attention": TOWERS,
}
AWQ_LAYERS = ((8192, 10240), (8192, 59392), (29696, 8192), (1536, 2048))
# Triton would specialise on counts of 1 and on multiples of 16, so these steps have both.
OTHER_STEPS = (
    {"sequences": ((1, 5),), "segments": (1,), "shared_prefixes": ((1, (17,)),)},
    {
        "sequences": ((1, 250), (15, 15)),
        "segments": (16,) * 16,
        "shared_prefixes": ((4, (250,) * 16),),
    },
    {"sequences": ((1, 3),) * 16 + ((2, 2),) * 16, "segments": (300, 2)},
    {"sequences": ((1, 2040),), "segments": (64,)},
)


class AbsentDriver:
    def __init__(self, capability):
        self._target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


class Misaligned(TritonKernels):
    """Moves every index tensor 4 bytes off its alignment."""

    def rope_and_store(self, qkv, cos, sin, cache, slots):
        return super().rope_and_store(qkv, cos, sin, cache, shifted(slots))

    def paged_attention(self, queries, cache, metadata):
        moved = {name: shifted(x) for name, x in vars(metadata).items() if torch.is_tensor(x)}
        return super().paged_attention(queries, cache, replace(metadata, **moved))

    def tower_attention(self, queries, keys, values, segments):
        moved = replace(segments, starts=shifted(segments.starts))
        return super().tower_attention(queries, keys, values, moved)


class BlankCases(Cases):
    """Nothing runs, so the inputs need no values."""

    def _draw(self, *shape):
        return torch.empty(shape, dtype=self._dtype)


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def compile_instead_of_launching(capability):
    """Returns a dict that fills with the compiled kernels and their constants, by hash."""
    compiled = {}

    def launcher(function, grid):
        def launch(*arguments, **constants):
            kernel = function.warmup(*arguments, grid=grid, **constants)
            compiled[kernel.hash] = kernel, constants

        return launch

    triton.runtime.driver.set_active(AbsentDriver(capability))
    triton.JITFunction.__getitem__ = launcher
    return compiled


def launch_everything(kernels, capability, dtype, step, sizes=slice(None)):
    kernels.chip = Chip(capability)
    for operation, models in MODELS.items():
        if operation == "fp8_linear" and (capability < 89 or dtype != torch.bfloat16):
            continue
        for shapes in models[sizes]:
            cases = BlankCases(replace(shapes, **step), torch.device("cpu"), dtype, seed=0)
            getattr(cases, operation)()(kernels)


def launch_awq(kernels, dtype, layers, token_counts, groups=AWQ_GROUP_SIZES):
    with torch.device("meta"):
        for (inputs, outputs), group in product(layers, groups):
            words = torch.empty(inputs, outputs // 8, dtype=torch.int32)
            scales = torch.empty(inputs // group, outputs, dtype=torch.float16)
            weight = AwqWeight(words, words[: len(scales)], scales)
            for bias, tokens in product([None, torch.empty(outputs, dtype=dtype)], token_counts):
                kernels.awq_linear(weight, bias)(torch.empty(tokens, inputs, dtype=dtype))


def describe(kernel, constants):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": constants,
        "shared_bytes": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": any(name in ptx for name in ("mma.sync", "mma_async", "tcgen05.mma")),
        "prefetches": "cp.async.cg" in ptx,
    }


def main(capability, dtype, largest):
    compiled = compile_instead_of_launching(capability)
    sizes = slice(-1 if largest else 0, None)
    launch_everything(TritonKernels(), capability, dtype, {}, sizes)
    token_counts = [*AWQ_ROWS[sizes], AWQ_ROWS[-1] + 1]
    launch_awq(TritonKernels(), dtype, AWQ_LAYERS[:1], token_counts, AWQ_GROUP_SIZES[sizes])
    warm = set(compiled)
    if not largest:  # what Triton specialises on is the same for every chip
        launch_awq(TritonKernels(), dtype, AWQ_LAYERS, [1, 2, 17, 48, 100, 255, 4096])
        for step in OTHER_STEPS:
            launch_everything(Misaligned(), capability, dtype, step)
    for key, (kernel, constants) in compiled.items():
        print(json.dumps({**describe(kernel, constants), "recompiled": key not in warm}))


if __name__ == "__main__":
    main(int(sys.argv[1]), getattr(torch, sys.argv[2]), sys.argv[3:] == ["largest"])
