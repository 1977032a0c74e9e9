"""Callers who use the service throughout, and write down all that they are told."""

import json
import re
import secrets
import threading
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field

import httpx2
from PIL import Image

from tests.support.batch_driver import jsonl
from tests.support.samples import data_url, encoded

IMAGES = [data_url(encoded(Image.new("RGB", (n + 1, 1)), "PNG")) for n in range(50)]
BAD = 37  # every row whose number this divides is no image


def body_of(number):
    url = data_url(b"text") if number % BAD == 0 else IMAGES[number % len(IMAGES)]
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}]}


@dataclass
class History:
    jobs: dict = field(default_factory=dict)  # id: the number of its request
    batches: dict = field(default_factory=dict)  # id: its rows
    cancelled: set = field(default_factory=set)  # asked to be, which may have come too late
    deleted: set = field(default_factory=set)
    seen: dict = field(default_factory=lambda: defaultdict(list))  # id: endings, or lines so far


class Traffic:
    def __init__(self, api, webhook_url, chance):
        self.history, self.over = History(), threading.Event()
        self.share, self._sent = 0, 0  # of the faults that have begun, and rows
        self._api, self._hook, self._chance = api, {"webhook_url": webhook_url}, chance

    def call(self, method, url, **options):
        """Sent until it is answered, as a careful client would."""
        headers = {"Idempotency-Key": secrets.token_hex(8)}
        for _ in range(1200):
            with suppress(httpx2.TransportError):
                answer = self._api.request(method, url, headers=headers, **options)
                if answer.status_code != 503:
                    assert answer.status_code < 500, f"{method} {url}: {answer.text}"
                    return answer
            time.sleep(0.05)
        raise AssertionError(f"{method} {url} was never answered")

    def send_jobs(self, pause):
        while not self.over.wait(pause):
            number = self._chance.randrange(10_000)
            job = self.call("POST", "/v1/jobs", json=body_of(number) | self._hook).json()
            self.history.jobs[job["id"]] = number
            if (luck := self._chance.random()) < 0.25:
                time.sleep(self._chance.uniform(0, 0.1))
                self.history.cancelled.add(job["id"])
                self._note(self.call("POST", f"/v1/jobs/{job['id']}/cancel").json())
            if luck < 0.03 or luck > 0.9:
                self.history.deleted.add(job["id"])
                self.call("DELETE", f"/v1/jobs/{job['id']}")

    def watch_jobs(self):
        while not self.over.wait(0.05):
            for job_id in list(self.history.jobs)[-40:][:: self._chance.randint(3, 9)]:
                if (answer := self.call("GET", f"/v1/jobs/{job_id}")).is_success:
                    self._note(answer.json())

    def send_batches(self, rows):
        """`rows` in all, in step with `share`, besides some batches that are cancelled."""
        while self._sent < rows:
            size = min(rows - self._sent, self._chance.choice([10, 300, max(rows // 25, 500)]))
            self._start_batch(size)
            self._sent += size
            if self._chance.random() < 0.15:
                self.history.cancelled.add(batch_id := self._start_batch(200))
                time.sleep(self._chance.uniform(0, 1))
                self.call("POST", f"/v1/batches/{batch_id}/cancel")
            while self._sent > self.share * rows and not self.over.wait(0.05):
                pass

    def rows_left(self):
        with suppress(httpx2.TransportError):
            if found := re.search(r"lensq_backlog_rows{.*} (.*)", self._api.get("/metrics").text):
                return float(found[1])
        return 0

    def watch_batches(self):
        cursors = defaultdict(int)
        while not self.over.wait(0.3):
            for batch_id in list(self.history.batches)[-3:]:
                url = f"/v1/batches/{batch_id}/output"
                answer = self.call("GET", url, params={"after": cursors[batch_id]})
                cursors[batch_id] = int(answer.headers["Lensq-Next"])
                self.history.seen[batch_id] += map(json.loads, answer.text.splitlines())

    def _start_batch(self, size):
        content = jsonl({"custom_id": str(n), "body": body_of(n)} for n in range(size))
        file = self.call("POST", "/v1/files", data={"purpose": "batch"}, files={"file": content})
        order = {"input_file_id": file.json()["id"], **self._hook}
        batch_id = self.call("POST", "/v1/batches", json=order).json()["id"]
        self.history.batches[batch_id] = size
        return batch_id

    def _note(self, job):
        if job["status"] not in ("queued", "running"):
            self.history.seen[job["id"]].append(ending_of(job))


def ending_of(job):
    return job["status"], job["result"], job["error"]
