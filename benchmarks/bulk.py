"""Rows and jobs per second, and peak memory, of everything but the model."""

import argparse
import base64
import io
import json
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from typing import Any

import httpx2
import psutil
from PIL import Image

from benchmarks.instant_service import Service, instant_service

CALLERS = 32
PROCESSES = ("engine_process", "preprocess", "benchmarks.instant", "api", "tasks", "redis")


def request(number: int) -> dict[str, Any]:
    """With an image of its own."""
    png = io.BytesIO()
    Image.new("RGB", (8, 8), number).save(png, "PNG", compress_level=0)
    image = {"url": f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"}
    content = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What is it?"}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 16}


def upload(api: httpx2.Client, rows: int) -> str:
    with tempfile.TemporaryFile() as file:
        for number in range(rows):
            row = {"custom_id": str(number), "body": request(number)}
            file.write(json.dumps(row).encode() + b"\n")
        answer = api.post("/v1/files", data={"purpose": "batch"}, files={"file": ("a", file)})
    return str(answer.raise_for_status().json()["id"])


def start(api: httpx2.Client, file_id: str) -> str:
    answer = api.post("/v1/batches", json={"input_file_id": file_id})
    return f"/v1/batches/{answer.raise_for_status().json()['id']}"


def wait_for(api: httpx2.Client, url: str, completed: int) -> None:
    while (batch := api.get(url).json())["request_counts"]["completed"] < completed:
        if batch["errors"] or batch["request_counts"]["failed"]:
            raise SystemExit(f"the batch went wrong: {batch}")
        time.sleep(0.1)


def time_batch(service: Service, rows: int) -> None:
    """From the call that creates it until it has ended. Then every line is checked."""
    api = service.api
    with peaks() as peak:
        file_id, started = upload(api, rows), time.perf_counter()
        wait_for(api, url := start(api, file_id), rows)
        while not (output := api.get(url).json()["output_file_id"]):
            time.sleep(0.01)
        seconds, seen = time.perf_counter() - started, bytearray(rows)
        with api.stream("GET", f"/v1/files/{output}/content") as answer:
            for line in answer.iter_lines():
                seen[int(json.loads(line)["custom_id"])] += 1
    if seen.count(1) != rows:
        raise SystemExit("some rows have no result, or several")
    memory = ", ".join(f"{name} {size / 1e6:.0f}" for name, size in peak.most_common())
    print(f"{rows:,} rows: {seconds:.1f} s, {rows / seconds:,.0f} rows/s; peak MB: {memory}")


def time_jobs(service: Service, jobs: int) -> None:
    def call(bodies: list[str]) -> None:
        connection = HTTPConnection("127.0.0.1", service.api.base_url.port)  # it costs little
        for body in bodies:
            connection.request("POST", "/v1/jobs", body.encode(), {"Prefer": "wait=60"})
            if (job := json.load(connection.getresponse())).get("status") != "completed":
                raise SystemExit(f"a job went wrong: {job}")

    bodies, started = [json.dumps(request(n)) for n in range(jobs)], time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, [bodies[n::CALLERS] for n in range(CALLERS)]))
    print(f"{jobs:,} single jobs: {jobs / (time.perf_counter() - started):,.0f} jobs/s")


def time_waits(service: Service, rows: int) -> None:
    """Of a job and of a ten-row batch, behind a large batch."""
    api, small = service.api, upload(service.api, 10)
    wait_for(api, start(api, upload(api, rows)), 200)
    started = time.perf_counter()
    api.post("/v1/chat/completions", json=request(0)).raise_for_status()
    answered = time.perf_counter()
    wait_for(api, start(api, small), 10)
    print(
        f"behind {rows:,} rows at 0.64 s a chunk: a job took {answered - started:.2f} s,",
        f"and a ten-row batch {time.perf_counter() - answered:.2f} s",
    )


@contextmanager
def peaks() -> Iterator[Counter[str]]:
    """The most resident memory that each process had."""
    peak, done = Counter[str](), threading.Event()

    def watch() -> None:
        while not done.wait(0.25):
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error, StopIteration):
                    words = " ".join([*filter(None, process.cmdline())][-4:])  # Redis pads its own
                    name = next(name for name in PROCESSES if name in words)
                    peak[name] = max(peak[name], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    yield peak
    done.set()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--jobs", type=int, default=5000)
    options = parser.parse_args()
    with instant_service() as service:
        service.api.post("/v1/chat/completions", json=request(0)).raise_for_status()
        time_jobs(service, options.jobs)
        for rows in options.rows:
            time_batch(service, rows)
    with instant_service("instant-0.01") as service:
        time_waits(service, min(options.rows, default=2000))


if __name__ == "__main__":
    main()
