"""Jobs per second and peak memory beside transformers' batched `generate`, in bfloat16.

Each side runs in a fresh process on the same files, and the sides take turns.
"""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from itertools import islice
from multiprocessing import get_context
from pathlib import Path
from statistics import harmonic_mean

import psutil
from PIL import Image

from benchmarks.workloads import WORKLOADS, Timing, Workload, distinct_jpegs, require_same_tokens
from examples.photos import photo_paths

SIDES = ("transformers", "lensq engine", "lensq service")
JOBS = {"caption": 64, "tiled": 8}


@contextmanager
def start(side: str, model: str) -> Iterator[Callable[[Workload, list[bytes]], Timing]]:
    """Each side imports only what it needs, since that counts towards its memory."""
    if side == "lensq service":
        from benchmarks.service import time_service
        from examples.local_service import local_service

        with local_service("--model", model, "--dtype", "bfloat16") as api:
            yield partial(time_service, api)
        return

    import torch

    from benchmarks import timing
    from benchmarks.peer import Peer
    from lensq.engine.checkpoint import Checkpoint

    if side == "transformers":
        device = "cuda" if torch.cuda.is_available() else "cpu"
        yield partial(timing.time_peer, Peer(model, torch.bfloat16, device))
    else:
        yield partial(timing.time_engine, *timing.start_engine(Checkpoint(model), dtype="bfloat16"))


def measure(side: str, model: str, workload: Workload, jpegs: list[bytes]) -> Timing:
    with start(side, model) as time:
        time(WORKLOADS["caption"], jpegs[:1])  # to warm up; no timed job has this image
        return time(workload, jpegs[1:])


def measure_apart(
    side: str, model: str, workload: Workload, jpegs: list[bytes]
) -> tuple[Timing, int]:
    """Returns the peak too: resident memory, summed over the side's processes."""
    peak = 0
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        result = pool.submit(measure, side, model, workload, jpegs)
        while wait([result], timeout=0.25).not_done:
            with suppress(psutil.NoSuchProcess):
                processes = psutil.Process().children(recursive=True)
                peak = max(peak, sum(process.memory_info().rss for process in processes))
    return result.result(), peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--images", type=Path, nargs="+", help="default: the example photos")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--jobs", type=int, help=f"in each round; default: {JOBS}")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    jpegs = distinct_jpegs([Image.open(x).convert("RGB") for x in options.images or photo_paths()])

    print(
        f"{'workload':10}{'side':16}{'jobs/s':>8}{'ratio':>7}{'peak GiB':>10}  each round's jobs/s"
    )
    for name in options.workloads:
        rounds: dict[str, list[tuple[Timing, int]]] = {side: [] for side in SIDES}
        for _ in range(options.rounds):
            files = list(islice(jpegs, 1 + (options.jobs or JOBS[name])))
            for side in SIDES:
                rounds[side].append(measure_apart(side, options.model, WORKLOADS[name], files))
            require_same_tokens([results[-1][0] for results in rounds.values()])
        rates = {side: harmonic_mean([x.rate for x, _ in rounds[side]]) for side in SIDES}
        for side, results in rounds.items():
            ratio, peak = rates[side] / rates[SIDES[0]], max(peak for _, peak in results) / 2**30
            each = " ".join(f"{timing.rate:.3g}" for timing, _ in results)
            print(
                f"{name:10}{side:16}{rates[side]:8.3g}{ratio:7.2f}{peak:10.1f}  {each}", flush=True
            )


if __name__ == "__main__":
    main()
