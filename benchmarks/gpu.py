"""Check and time lensq on a GPU, with random weights at real sizes and no network.

Needs only torch, Triton, transformers, NumPy and Pillow. Exits with an error if a check fails.
"""

import argparse
import random
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from PIL import Image
from transformers.utils.logging import disable_progress_bar

from benchmarks.limit import least_seconds, measure_chip
from benchmarks.peer import Peer
from benchmarks.random_checkpoint import SIZES, save_random_checkpoint
from benchmarks.timing import answer_all, start_engine, time_engine, time_peer
from benchmarks.workloads import WORKLOADS, distinct_jpegs, require_same_tokens
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.hardware import Hardware
from lensq.engine.models.registry import family_of
from lensq.engine.options import EngineOptions
from lensq.engine.request import Sampling
from lensq.kernels.check import Shapes, check

_STEP = Shapes(
    segments=(1, 64, 729, 1024),
    sequences=((1, 1), (1, 4000), (1, 0), (1, 130), (2, 17), (300, 300), (200, 1100)),
)
SHAPES = [  # between them, every head size of the supported and planned families
    replace(_STEP, width=576, inner=1536, heads=9, kv_heads=3, tower_width=768, tower_heads=12),
    replace(_STEP, width=3072, inner=8192, heads=32, kv_heads=32, head_size=96, tower_head_size=72),
    replace(
        _STEP, width=3584, inner=18944, heads=28, kv_heads=4, head_size=128, tower_head_size=80
    ),
]
JOBS = {"caption": 768, "tiled": 96}
PEER_JOBS = 64
STEPS = 8
SMALL_CACHE = 2**30
ROW = "{:10}" + "{:>14}" * 5
STARTED = time.monotonic()


def check_kernels(device: str) -> None:
    hardware = Hardware.choose(EngineOptions(device=device))
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for shapes in SHAPES:
            errors = check(hardware.kernels, shapes, hardware.device, dtype)
            worst = max(errors, key=errors.__getitem__)
            heads = f"heads of {shapes.head_size} and {shapes.tower_head_size}"
            say(f"kernels agree in {dtype} with {heads}; worst is {worst}, {errors[worst]:.1e}")


def check_engine(model: str, device: str, jpegs: list[bytes]) -> None:
    """Five sequences of unlike lengths, so that prefill is chunked and decode graphs are padded."""
    conversations = [WORKLOADS["caption"].conversation(jpeg) for jpeg in jpegs[:4]]
    conversations.append(WORKLOADS["tiled"].conversation(jpegs[4]))
    sampling = Sampling(max_tokens=STEPS, top_logprobs=20, ignore_eos=True)

    def ours(**options: str) -> tuple[torch.Tensor, torch.Tensor]:
        """The best tokens and their logprobs: [conversations, steps, 20]."""
        engine, prompter = start_engine(
            model,
            device=device,
            kv_cache_bytes=SMALL_CACHE,
            step_tokens=300,
            step_sequences=8,
            **options,
        )
        answers = answer_all(engine, [prompter.build(x) for x in conversations], sampling)
        tops = [[token.top for token in answer.logprobs or ()] for answer in answers]
        ids = [[[x.token_id for x in top] for top in steps] for steps in tops]
        values = [[[x.logprob for x in top] for top in steps] for steps in tops]
        return torch.tensor(ids), torch.tensor(values)

    def theirs(dtype: torch.dtype) -> torch.Tensor:
        peer = Peer(model, dtype, device)
        return torch.stack([peer.logprobs(conversation, STEPS) for conversation in conversations])

    exact = theirs(torch.float32)
    for kernels in ("reference", "auto"):
        ids, values = ours(dtype="float32", kernels=kernels)
        error = float((values - exact.gather(-1, ids)).abs().max())
        if not (error <= 1e-3 and ids[..., 0].equal(exact.argmax(dim=-1))):
            raise SystemExit(f"the engine on {kernels} kernels is off transformers by {error:.1e}")
        say(
            f"the engine on {kernels} kernels has transformers' tokens; logprobs within {error:.1e}"
        )

    # In bfloat16 an answer may take another path. Steps are compared up to that point.
    ids, values = ours(dtype="bfloat16")
    rounded = theirs(torch.bfloat16)
    agree = (ids[..., 0] == exact.argmax(dim=-1)) & (rounded.argmax(dim=-1) == exact.argmax(dim=-1))
    same_path = torch.nn.functional.pad(agree.long(), (1, -1), value=1).cumprod(dim=1).bool()
    errors = [
        (x - exact.gather(-1, ids))[same_path].abs().mean()
        for x in (values, rounded.gather(-1, ids))
    ]
    summary = f"in bfloat16, lensq is {errors[0]:.4f} from float32 and transformers {errors[1]:.4f}"
    if not errors[0] <= errors[1]:
        raise SystemExit(summary)
    say(summary)


def time_workloads(model: str, device: str, jpegs: Iterator[bytes], jobs: int | None) -> None:
    chip = measure_chip(torch.device(device))
    say(f"measured limits: {chip.flops / 1e12:.3g} TFLOP/s, {chip.bandwidth / 1e9:.3g} GB/s")
    files = {name: list(islice(jpegs, jobs or JOBS[name])) for name in WORKLOADS}
    warm_up = list(islice(jpegs, 2))
    peer, theirs = Peer(model, torch.bfloat16, device), {}
    for name, workload in WORKLOADS.items():
        time_peer(peer, workload, warm_up)
        theirs[name] = time_peer(peer, workload, files[name][:PEER_JOBS])
    del peer  # the engine takes what memory is free
    engine, prompter = start_engine(model, device=device, dtype="bfloat16")
    family = family_of(Checkpoint(model))
    print(ROW.format("jobs/s", "lensq", "transformers", "ratio", "limit", "share"))
    for name, workload in WORKLOADS.items():
        time_engine(engine, prompter, workload, warm_up)
        ours = time_engine(engine, prompter, workload, files[name])
        require_same_tokens([ours, theirs[name]])
        limit = 1 / least_seconds(family, prompter.build(workload.conversation(warm_up[0])), chip)
        figures = (ours.rate, theirs[name].rate, ours.rate / theirs[name].rate, limit)
        print(ROW.format(name, *(f"{x:.3f}" for x in figures), f"{ours.rate / limit:.0%}"))


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:3.0f} s] {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="256M")
    parser.add_argument("--device", default="cuda", help="cpu tries this command out")
    parser.add_argument("--jobs", type=int, help=f"default: {JOBS}")
    options = parser.parse_args()
    if options.device != "cpu":
        if not torch.cuda.is_available():
            raise SystemExit("there is no CUDA device here")
        say(f"{torch.cuda.get_device_name(options.device)}, torch {torch.__version__}")
    disable_progress_bar()
    blotches = Image.frombytes("RGB", (32, 24), random.Random(0).randbytes(32 * 24 * 3))
    jpegs = distinct_jpegs([blotches.resize((640, 480))])
    check_kernels(options.device)
    with tempfile.TemporaryDirectory() as folder:
        model = str(save_random_checkpoint(Path(folder), SIZES[options.size]))
        # By default, cuDNN would round transformers' float32 patch convolution to TF32.
        with torch.backends.cudnn.flags(enabled=False):
            check_engine(model, options.device, list(islice(jpegs, 5)))
        time_workloads(model, options.device, jpegs, options.jobs)
    say("done")


if __name__ == "__main__":
    main()
