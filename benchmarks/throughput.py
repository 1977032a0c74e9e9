"""Jobs per second of lensq's engine and its whole service, beside any OpenAI-compatible server.

The sides take turns on the same files and cores, so only figures within one run compare.
"""

import argparse
import json
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from math import ceil, nan
from pathlib import Path
from statistics import geometric_mean, harmonic_mean, mean, median

from PIL import Image

from benchmarks import service, sides
from benchmarks.sides import Side
from benchmarks.workloads import WORKLOADS, Job, Timing, require_same_tokens
from examples.photos import photo_paths

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
OURS = ("engine", "jobs", "batch")
USUAL = ("caption", "tiled", "rubric", "questions", "extract", "photos")
ROW = "{:16}{:14}{:>8}{:>7}{:>7}{:>9}{:>9}  {}"


class Run:
    """Ratios are to the first side: the peer if there is one, and otherwise the first named."""

    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self._options, self._sides = options, dict[str, Side]()
        self._sources = [Image.open(x).convert("RGB") for x in options.images or photo_paths()]
        self._jpegs: dict[object, Iterator[bytes]] = {}
        self._ratios: dict[str, list[float]] = {}
        first, choice = self._warm_up("caption"), (options.model, options.dtype)
        if options.peer:
            peer = sides.peer(options.peer, options.model, options.peer_command, options.peer_low)
            self._sides["peer"] = Side(stack, peer, first, pauses=True)
        lower = [(options.sides[-1], options.quantize)] if options.quantize else []
        for name, quantize in [*((name, None) for name in options.sides), *lower]:
            starting = {
                "transformers": sides.in_a_process(sides.bare_transformers, *choice),
                "engine": sides.in_a_process(sides.bare_engine, *choice, quantize),
                "jobs": sides.whole_service(service.time_jobs, *choice, quantize),
                "batch": sides.whole_service(service.time_batch, *choice, quantize),
            }[name]
            self._sides[f"{name} {quantize or ''}".strip()] = Side(stack, starting, first)

    def workload(self, name: str) -> None:
        workload, options = WORKLOADS[name], self._options
        if workload.schema or workload.size:  # a side may compile something for the first
            self._take_turns(self._warm_up(name))
        rounds, limits = [], []
        for edition in range(options.rounds):
            jobs = self._draw(name, options.jobs or ceil(options.scale * workload.jobs), edition)
            rounds.append(self._take_turns(jobs, backwards=edition % 2 == 1))
            limits.append(_limit(options, jobs, rounds[-1][next(reversed(self._sides))]))
        rates = {side: harmonic_mean([x[side].rate for x in rounds]) for side in self._sides}
        for side, rate in rates.items():
            ratio, timings = rate / next(iter(rates.values())), [x[side] for x in rounds]
            self._ratios.setdefault(side, []).append(ratio)
            figures = (
                f"{rate:.3g}",
                f"{ratio:.2f}",
                f"{rate / harmonic_mean(limits):.0%}",
                f"{mean(x.prompt_tokens / x.jobs for x in timings):.0f}",
                f"{mean(x.answer_tokens / x.jobs for x in timings):.0f}",
                " ".join(f"{x.rate:.3g}" for x in timings),
            )
            print(ROW.format(name, side, *figures), flush=True)

    def summary(self) -> None:
        options = self._options
        alone = [
            self._take_turns(self._draw(options.workloads[0], 1)) for _ in range(options.alone)
        ]
        print(f"\n{'side':14}{'geometric mean':>15}{'alone s':>9}{'start s':>9}{'peak GiB':>10}")
        for name, side in self._sides.items():
            ratio, seconds = geometric_mean(self._ratios[name]), [x[name].seconds for x in alone]
            seen = f"{side.start_seconds:9.1f}{side.peak / 2**30:10.1f}" if side.peak else ""
            print(f"{name:14}{ratio:15.2f}{median(seconds or [nan]):9.2f}{seen}", flush=True)

    def _draw(self, name: str, jobs: int, edition: int = 0) -> list[Job]:
        """Workloads with one kind of image share a supply, so that none sees another's."""
        workload = WORKLOADS[name]
        if (kind := (workload.size, workload.pages)) not in self._jpegs:
            self._jpegs[kind] = workload.images(self._sources, self._options.pdf)
        return workload.draw(self._jpegs[kind], jobs, edition)

    def _warm_up(self, name: str) -> list[Job]:
        """One job, cut short unless its JSON has to close."""
        return [x if x.workload.schema else replace(x, tokens=16) for x in self._draw(name, 1)]

    def _take_turns(self, jobs: list[Job], backwards: bool = False) -> dict[str, Timing]:
        order = list(self._sides)[:: -1 if backwards else 1]
        timings = {name: self._sides[name].time(jobs) for name in order}
        require_same_tokens(list(timings.values()), answers=jobs[0].workload.ignore_eos)
        return timings


def _limit(options: argparse.Namespace, jobs: list[Job], timing: Timing) -> float:
    """Measured after each round, since a shared host's speed drifts."""
    from benchmarks.limit import least_seconds, measure_chip
    from lensq.engine.checkpoint import Checkpoint
    from lensq.engine.inputs.input_processor import InputProcessor
    from lensq.engine.models.family import family_of

    checkpoint, chip = Checkpoint(options.model), measure_chip("auto", options.dtype)
    input_processor, answer = InputProcessor(checkpoint), timing.answer_tokens / timing.jobs
    prompts = [input_processor.build(job.conversation()) for job in jobs]
    return 1 / least_seconds(family_of(checkpoint), prompts, answer, chip)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="bfloat16", help="start the peer with the same")
    parser.add_argument("--quantize", help="int8 or fp8: times the last side in that too")
    parser.add_argument("--images", type=Path, nargs="+", help="default: the example photos")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=USUAL)
    parser.add_argument("--pdf", type=Path, help="for the workload pages")
    parser.add_argument("--sides", nargs="*", choices=("transformers", *OURS), default=OURS)
    parser.add_argument("--jobs", type=int, help="in a round; by default each workload's own")
    parser.add_argument("--scale", type=float, default=1, help="of each workload's own jobs")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--alone", type=int, default=3, help="jobs that are also timed one by one")
    parser.add_argument("--peer", help="its base URL, ending in /v1; PEER_API_KEY holds any key")
    parser.add_argument("--peer-command", help="starts the peer, so that it can be measured")
    parser.add_argument(
        "--peer-low", type=json.loads, default={}, help="JSON that asks the peer for low detail"
    )
    options = parser.parse_args()
    if options.peer_command and not options.peer:
        parser.error("--peer-command needs --peer")
    if not (options.sides or options.peer):
        parser.error("name one of --sides, or a --peer")
    if options.quantize and not {*options.sides[-1:]} & {*OURS}:
        parser.error("--quantize needs one of lensq's sides last in --sides")
    if "pages" in options.workloads and not (options.pdf and options.pdf.is_file()):
        parser.error("the workload pages needs a file as --pdf")
    open_ended = [name for name in options.workloads if not WORKLOADS[name].ignore_eos]
    if "transformers" in options.sides and open_ended:
        parser.error(f"transformers runs only answers of a set length; leave out {open_ended[0]}")
    with ExitStack() as stack:
        run = Run(options, stack)
        print(
            ROW.format("workload", "side", "jobs/s", "ratio", "limit", "prompt", "answer", "rounds")
        )
        for name in options.workloads:
            run.workload(name)
        run.summary()
    if options.quantize:
        from benchmarks.agreement import report

        report(options.model, options.images or photo_paths(), options.dtype, options.quantize)


if __name__ == "__main__":
    main()
