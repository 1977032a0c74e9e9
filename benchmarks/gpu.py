"""Check and time lensq on a GPU, with random weights at real sizes and no network.

Needs only torch, Triton, transformers, NumPy and Pillow. Exits with an error if a check fails.
"""

import argparse
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice, repeat
from pathlib import Path

import torch
from PIL import Image
from transformers.utils.logging import disable_progress_bar

from benchmarks import gpu_checks
from benchmarks.gpu_attention import time_decode_attention
from benchmarks.limit import Chip, least_seconds, measure_chip
from benchmarks.peer import Peer
from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import PUBLISHED, TINY
from benchmarks.random_models.specs import shallow
from benchmarks.timing import start_engine, time_engine, time_peer
from benchmarks.workloads import WORKLOADS, Timing, distinct_jpegs, require_same_tokens
from lensq.engine.engine import Engine
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.models.family import family_of

SPECS = PUBLISHED | TINY
FAMILIES = ["Qwen2-VL-2B", "Qwen2.5-VL-3B", "Qwen3-VL-2B", "Qwen2-VL-7B-AWQ", "Phi-3.5-vision"]
FAMILIES += ["LLaVA-1.5-7B", "MiniCPM-Llama3-V-2.5"]
JOBS = {"caption": 512, "tiled": 64}
TARGET = 0.6  # of the limit, for SmolVLM and for `TIMED_IN_FULL`
TIMED_IN_FULL = ("Qwen2-VL-2B", "Qwen3-VL-2B")
FEW_JOBS = 64  # for transformers, and for the larger models
LAST_START_SECONDS = 6.5 * 60
ROW = "{:10}" + "{:>14}" * 5


class Run:
    def __init__(self, folder: Path, device: str, jobs: int | None) -> None:
        self.problems: list[str] = []
        self._folder, self._device, self._jobs = folder, device, jobs
        self._started = time.monotonic()
        blotches = Image.frombytes("RGB", (32, 24), random.Random(0).randbytes(32 * 24 * 3))
        self._jpegs = distinct_jpegs([blotches.resize((640, 480))])
        self._photo = next(distinct_jpegs([blotches.resize((4032, 3024))]))

    @cached_property
    def _chip(self) -> Chip:
        return measure_chip(self._device)

    def beside_transformers(self, name: str) -> None:
        checkpoint = RandomCheckpoint(self._folder / "saved", SPECS[name], self._device)
        checkpoint.save()
        self._step(name, gpu_checks.check_sampler, self._device)
        self._check(name)
        self._step(
            name, gpu_checks.check_against_transformers, checkpoint, self._device, self._take(9)
        )
        self._step(name, gpu_checks.check_eight_bits, checkpoint, self._device, self._take(3))
        self._step(name, self._attention, checkpoint)
        self._step(name, self._compare_speed, checkpoint)

    def family(self, name: str) -> None:
        if time.monotonic() - self._started > LAST_START_SECONDS:
            self.problems.append(f"{name} was not run, for lack of time; name it with --families")
            return
        self._check(name)
        checkpoint = RandomCheckpoint(self._folder / name, SPECS[name], self._device)
        if name in TIMED_IN_FULL:
            self._step(name, self._attention, checkpoint)
        self._step(name, self._speed, checkpoint, name in TIMED_IN_FULL)

    def _check(self, name: str) -> None:
        """At real widths and three layers deep, so that float32 fits any card."""
        checkpoint = RandomCheckpoint(
            self._folder / f"{name}-3", shallow(SPECS[name]), self._device
        )
        self._step(name, gpu_checks.check_kernels, checkpoint, self._device)
        self._step(name, gpu_checks.check_engine, checkpoint, self._device, self._take(3))

    def _attention(self, checkpoint: RandomCheckpoint) -> str:
        return time_decode_attention(checkpoint, self._device, self._chip)

    def _speed(self, checkpoint: RandomCheckpoint, in_full: bool) -> str:
        engine, input_processor = start_engine(checkpoint, device=self._device)
        timed, caption = partial(time_engine, engine, input_processor), WORKLOADS["caption"]
        # With the pool at its full size, so this fails if too little was kept for the encoder.
        timed(WORKLOADS["tiled"].draw(repeat(self._photo), 2))
        if in_full:
            shares = []
            for name, jobs in JOBS.items():
                files = self._take(self._jobs or jobs)
                ours, limit = self._beside_limit(checkpoint, engine, input_processor, name, files)
                shares.append(
                    f"{ours.rate:.3g} {name} jobs/s, {ours.rate / limit:.0%} of the limit"
                )
            return f"{'; '.join(shares)} (target {TARGET:.0%})"
        timed(caption.draw(self._jpegs, 2))
        rate = timed(caption.draw(self._jpegs, self._jobs or FEW_JOBS)).rate
        return f"{rate:.3g} caption jobs/s at full depth"

    def _beside_limit(
        self,
        checkpoint: RandomCheckpoint,
        engine: Engine,
        input_processor: InputProcessor,
        name: str,
        files: list[bytes],
    ) -> tuple[Timing, float]:
        """The engine's timing after a warm-up, and the most jobs/s that the chip allows."""
        workload = WORKLOADS[name]
        time_engine(engine, input_processor, workload.draw(self._jpegs, 2))
        ours = time_engine(engine, input_processor, workload.draw(iter(files), len(files)))
        prompts = [input_processor.build(workload.conversation(files[0]))]
        return ours, 1 / least_seconds(family_of(checkpoint), prompts, workload.tokens, self._chip)

    def _compare_speed(self, checkpoint: RandomCheckpoint) -> str:
        chip = self._chip
        files = {name: self._take(self._jobs or JOBS[name]) for name in JOBS}
        workloads = {name: WORKLOADS[name] for name in JOBS}
        warm_up, theirs = self._take(2), {}
        peer = Peer(checkpoint.name, torch.bfloat16, self._device)
        for name, workload in workloads.items():
            time_peer(peer, workload, warm_up)
            theirs[name] = time_peer(peer, workload, files[name][:FEW_JOBS])
        del peer  # the engine takes what memory is free
        engine, input_processor = start_engine(checkpoint, device=self._device, dtype="bfloat16")
        lines = [
            f"the limits are {chip.flops / 1e12:.3g} TFLOP/s and {chip.bandwidth / 1e9:.0f} GB/s"
        ]
        lines.append(ROW.format("jobs/s", "lensq", "transformers", "ratio", "limit", "share"))
        for name in workloads:
            ours, limit = self._beside_limit(checkpoint, engine, input_processor, name, files[name])
            require_same_tokens([ours, theirs[name]])
            figures = (ours.rate, theirs[name].rate, ours.rate / theirs[name].rate, limit)
            lines.append(
                ROW.format(name, *(f"{x:.3f}" for x in figures), f"{ours.rate / limit:.0%}")
            )
        return "\n".join([*lines, f"the target is a share of {TARGET:.0%}"])

    def _step(self, name: str, action: Callable[..., str], *arguments: object) -> None:
        """A step that fails is reported, and the others still run."""
        try:
            found = action(*arguments)
        except Exception as error:
            traceback.print_exc()
            found = f"FAILED: {error}"
            self.problems.append(f"{name}: {found}")
        print(f"[{time.monotonic() - self._started:3.0f} s] {name}: {found}", flush=True)
        torch.cuda.empty_cache()

    def _take(self, count: int) -> list[bytes]:
        return list(islice(self._jpegs, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    smolvlms = [name for name in SPECS if name.lower().startswith("smolvlm")]
    parser.add_argument("--model", choices=smolvlms, default=smolvlms[0])
    parser.add_argument("--families", nargs="*", choices=SPECS, default=FAMILIES)
    parser.add_argument("--device", default="cuda", help="cpu tries this command out")
    parser.add_argument("--jobs", type=int, help=f"default: {JOBS}")
    options = parser.parse_args()
    if options.device != "cpu":
        if not torch.cuda.is_available():
            raise SystemExit("there is no CUDA device here")
        print(f"{torch.cuda.get_device_name(options.device)}, torch {torch.__version__}")
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder), options.device, options.jobs)
        run.beside_transformers(options.model)
        for name in options.families:
            run.family(name)
    if run.problems:
        raise SystemExit("\n".join(run.problems))


if __name__ == "__main__":
    main()
