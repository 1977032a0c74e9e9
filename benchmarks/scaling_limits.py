"""What a job, a chunk and an idle worker ask of Redis and of S3: counted on the real roles."""

import logging
import os
import re
import time
from collections import Counter
from collections.abc import Callable

import boto3
import redis
from moto.server import ThreadedMotoServer

from benchmarks.bulk import request, start, upload, wait_for
from benchmarks.instant_service import Service, instant_service
from benchmarks.scaling import World
from lensq.service.batches.ordering import CHUNK_ROWS

JOBS, CHUNKS, IDLE_SECONDS = 100, 10, 10
COMMANDS = "Redis commands, with those in scripts"


class Requests(logging.Handler):
    """From moto's log. S3 counts a DELETE as a write. Listings are left out."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter[str]()

    def emit(self, record: logging.LogRecord) -> None:
        if found := re.search(r"(GET|HEAD|PUT|POST|DELETE) /store/(\w+)", record.getMessage()):
            kind = "reads" if found[1] in ("GET", "HEAD") else "writes"
            self.counts[f"S3 {kind} under {found[2]}/"] += 1


def totals(service: Service, requests: Requests) -> Counter[str]:
    with redis.Redis.from_url(service.env["LENSQ_REDIS_URL"]) as client:
        return requests.counts + Counter({COMMANDS: client.info()["total_commands_processed"]})


def run_jobs(service: Service) -> None:
    """Each is submitted, and read once after it has ended."""
    api = service.api
    ids = [api.post("/v1/jobs", json=request(n)).json()["id"] for n in range(JOBS)]
    while re.search(r"^lensq_backlog_rows\S* [1-9]", api.get("/metrics").text, re.MULTILINE):
        time.sleep(1)
    if {api.get(f"/v1/jobs/{x}").json()["status"] for x in ids} != {"completed"}:
        raise SystemExit("some jobs did not complete")


def main() -> None:
    requests, log = Requests(), logging.getLogger("werkzeug")
    log.addHandler(requests)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{server.get_host_and_port()[1]}",
    )
    boto3.client("s3").create_bucket(Bucket="store")
    with instant_service(f"instant-{1 / World.rate}", store="s3://store") as service:
        api, rows = service.api, CHUNKS * CHUNK_ROWS
        api.post("/v1/chat/completions", json=request(0)).raise_for_status()
        file_id = upload(api, rows)

        def run_batch() -> None:
            url = start(api, file_id)
            time.sleep(rows / World.rate)  # so that few polls are counted
            wait_for(api, url, rows)

        cases: dict[str, tuple[Callable[[], None], int]] = {
            "idle second": (lambda: time.sleep(IDLE_SECONDS), IDLE_SECONDS),
            "job": (lambda: run_jobs(service), JOBS),
            "chunk": (run_batch, CHUNKS),
        }
        for name, (run, count) in cases.items():
            before = totals(service, requests)
            run()
            for what, total in sorted((totals(service, requests) - before).items()):
                print(f"each {name}: {total / count:,.1f} {what}")
        with redis.Redis.from_url(service.env["LENSQ_REDIS_URL"]) as client:
            before_kill = len(client.client_list())
            service.kill("worker")
            time.sleep(2)
            print(f"each worker: {before_kill - len(client.client_list())} Redis connections")


if __name__ == "__main__":
    main()
