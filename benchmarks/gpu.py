"""Check and time lensq on a GPU, with random weights at real sizes and no network.

Needs only torch, Triton, transformers, NumPy and Pillow. It ends with a short report, and exits
with an error if a check fails or an engine falls back to plain PyTorch.
"""

import argparse
import logging
import random
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, repeat
from pathlib import Path

import torch
from PIL import Image
from transformers.utils.logging import disable_progress_bar

from benchmarks import gpu_checks
from benchmarks.gpu_attention import time_attention
from benchmarks.gpu_levers import WARM_UP, time_levers
from benchmarks.gpu_report import Report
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
LEVER_JOBS = 768  # three times what runs together
FEW_JOBS = 64  # for transformers, and for the larger models
LAST_START_SECONDS = 8 * 60
ROW = "{:10}" + "{:>14}" * 5


class Run:
    def __init__(self, folder: Path, device: str, jobs: int | None) -> None:
        self.report = Report(device)
        self._folder, self._device, self._jobs = folder, device, jobs
        self._started = time.monotonic()
        blotches = Image.frombytes("RGB", (32, 24), random.Random(0).randbytes(32 * 24 * 3))
        self._jpegs = distinct_jpegs([blotches.resize((640, 480))])
        self._photo = next(distinct_jpegs([blotches.resize((4032, 3024))]))

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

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
        self._time(name, self._attention, checkpoint)
        self._time(name, self._compare_speed, checkpoint)
        files = self._take((self._jobs or LEVER_JOBS) + WARM_UP)
        self._time(name, time_levers, checkpoint, self._device, files)

    def family(self, name: str) -> None:
        if self.seconds > LAST_START_SECONDS:
            self.report.left_out.append(name)
            return
        self._check(name)
        checkpoint = RandomCheckpoint(self._folder / name, SPECS[name], self._device)
        if name in TIMED_IN_FULL:
            self._time(name, self._attention, checkpoint)
        self._time(name, self._speed, checkpoint, name in TIMED_IN_FULL)

    def _check(self, name: str) -> None:
        """At real widths and three layers deep, so that float32 fits any card."""
        checkpoint = RandomCheckpoint(
            self._folder / f"{name}-3", shallow(SPECS[name]), self._device
        )
        self._step(name, gpu_checks.check_kernels, checkpoint, self._device)
        self._step(name, gpu_checks.check_engine, checkpoint, self._device, self._take(3))

    def _attention(self, checkpoint: RandomCheckpoint) -> str:
        return time_attention(checkpoint, self._device, self._chip)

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
        self.report.passed += bool(self._try(name, action, *arguments))

    def _time(self, name: str, action: Callable[..., str], *arguments: object) -> None:
        if found := self._try(name, action, *arguments):
            self.report.figures.append(f"{name}: {found}")

    def _try(self, name: str, action: Callable[..., str], *arguments: object) -> str | None:
        """A step that fails is reported, and the others still run."""
        found = None
        try:
            found = action(*arguments)
        except Exception as error:
            traceback.print_exc()
            self.report.problems.append(f"{name}, {action.__name__.strip('_')}: {error}")
        print(f"[{self.seconds:3.0f} s] {name}: {found or 'FAILED'}", flush=True)
        with suppress(RuntimeError):  # the report is still wanted after the device is lost
            torch.cuda.empty_cache()
        return found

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
    if options.device != "cpu" and not torch.cuda.is_available():
        raise SystemExit("there is no CUDA device here")
    disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        run, log = Run(Path(folder), options.device, options.jobs), logging.getLogger("lensq")
        log.addHandler(run.report)
        try:
            run.beside_transformers(options.model)
            for name in options.families:
                run.family(name)
        finally:
            log.removeHandler(run.report)
            print(f"\n{run.report.text(run.seconds)}")
    if run.report.problems:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
