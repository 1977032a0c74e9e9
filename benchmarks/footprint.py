"""What `lensq up` costs: the time to its first answer, and its memory over many distinct images."""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path

from PIL import Image

from benchmarks.service import time_jobs
from benchmarks.sides import Side, whole_service
from benchmarks.workloads import Workload, distinct_jpegs
from examples.photos import photo_paths
from lensq.infra.settings import DEFAULT_MODEL

SHORT = Workload(jobs=1, tokens=8)
READINGS = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="memory uses a tiny one")
    parser.add_argument("--jobs", type=int, default=6000, help="for memory; 0 leaves that out")
    options = parser.parse_args()
    jpegs = distinct_jpegs([Image.open(path).convert("RGB") for path in photo_paths()])
    with tempfile.TemporaryDirectory() as folder:
        for name in ("very first start", "later start"):
            with ExitStack() as stack:
                fresh = {"NUMBA_CACHE_DIR": f"{folder}/cpu", "TRITON_CACHE_DIR": f"{folder}/gpu"}
                starting = whole_service(time_jobs, options.model, "auto", env=fresh)
                side = Side(stack, starting, SHORT.draw(jpegs, 1))
                print(f"{name}: {side.start_seconds:.1f} s to an answer", flush=True)
        if not options.jobs:
            return

        from benchmarks.random_models.checkpoints import RandomCheckpoint
        from benchmarks.random_models.sizes import TINY

        tiny = RandomCheckpoint(Path(folder, "tiny"), TINY["smolvlm"]).save()
        with ExitStack() as stack:
            side = Side(stack, whole_service(time_jobs, tiny, "auto"), SHORT.draw(jpegs, 1))
            jobs = -(-options.jobs // READINGS)
            for reading in range(1, 1 + READINGS):
                side.time(SHORT.draw(jpegs, jobs))
                print(
                    f"after {reading * jobs} images: {side.resident() / 2**20:.0f} MiB", flush=True
                )


if __name__ == "__main__":
    main()
