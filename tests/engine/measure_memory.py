"""Print the resident memory that a Qwen of real width takes to load and to encode, in a process of
its own so that nothing freed earlier can hide it."""

import json
import re
import sys
from pathlib import Path

import torch

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.specs import Text, Vision, qwen25
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor import memory
from lensq.engine.executor.runtime_config import RuntimeConfig
from lensq.engine.executor.self_check import check_for
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import family_of
from lensq.engine.options import EngineOptions


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth(action):
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before, result = resident("VmRSS"), action()
    return resident("VmHWM") - before, result


@torch.inference_mode()
def main():
    spec = qwen25(Text(1024, 4096, 24, 8, 2, 512), Vision(1280, 3420, 1, 16), tokens=2000)
    checkpoint = Checkpoint(RandomCheckpoint(Path(sys.argv[1]), spec).save())
    family, runtime = family_of(checkpoint), RuntimeConfig.choose(EngineOptions("cpu", "bfloat16"))
    check_for(family, None, runtime)  # so that the kernels are compiled
    weights = Weights(checkpoint.tensors(), runtime.kernels, runtime.device, runtime.dtype)
    loading, (encoder, _) = growth(lambda: family.load(weights))
    encoding, _ = growth(
        lambda: encoder([torch.from_numpy(family.image_processor.largest_crop().pixels)])
    )
    size = sum(path.stat().st_size for path in checkpoint.weight_files())
    bound = memory.encoder_bytes(family, runtime)
    print(json.dumps({"weights": size, "loading": loading, "encoding": encoding, "bound": bound}))


if __name__ == "__main__":
    main()
