"""Break the service in every way we know while work flows, and then check its promises."""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import redis

from benchmarks.instant_service import instant_service
from lensq.infra.processes import Tethered
from lensq.infra.redis.work_queue import INDEX
from tests.faults.checker import broken_promises
from tests.faults.traffic import Traffic
from tests.support.http_mock import SECRET, MockServer, Reply

CLAIM_SECONDS = 2
WORKERS = ("worker", "worker 2")
OPEN_FOLDERS = ("open", "batches/open", "webhooks/due")


class Faults:
    """Each method is one fault, and leaves the service able to recover."""

    def __init__(self, folder, chance):
        self.control, self.service = folder / "trouble", None
        self._socket, self._chance, self._redis = folder / "redis", chance, None
        self.redis_url = f"unix://{self._socket}"
        self.control.touch()
        self.restart_redis()

    def kill_worker(self):
        self.service.start(self._chance.choice(WORKERS))

    def stop_worker(self):
        self.service.roles[name := self._chance.choice(WORKERS)].stop(patience=5)
        self.service.start(name)

    def pause_worker(self):
        os.kill(pid := self.service.roles[self._chance.choice(WORKERS)].pid, signal.SIGSTOP)
        time.sleep(CLAIM_SECONDS * 1.5)
        os.kill(pid, signal.SIGCONT)

    def kill_engine(self):
        self._kill_child("engine_process.main")

    def kill_preprocessor(self):
        self._kill_child("preprocess.main")

    def kill_api(self):
        self.service.start("api")

    def kill_celery(self):
        self.service.start("tasks")

    def flush_redis(self):
        with suppress(redis.ConnectionError):
            redis.Redis.from_url(self.redis_url).flushall()

    def restart_redis(self):
        if self._redis:
            self._redis.stop()
            time.sleep(0.5)
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        options = ["--port", "0", "--unixsocket", str(self._socket), "--save", ""]
        self._redis = Tethered([program, *options], stdout=subprocess.DEVNULL)

    def fail_store(self):
        self._trouble("fail")

    def stall_store(self):
        self._trouble("stall")

    def lose_replies(self):
        self._trouble("lose")

    def _restart_ended(self):
        """As whatever supervises a deployment would."""
        for name, role in list(self.service.roles.items()):
            if role.exit_code() is not None:
                self.service.start(name)

    def _trouble(self, kind):
        self.control.write_text(kind)
        time.sleep(1)
        self.control.write_text("")

    def _kill_child(self, name):
        with suppress(psutil.Error):
            worker = self.service.roles[self._chance.choice(WORKERS)]
            for child in psutil.Process(worker.pid).children():
                if " ".join(child.cmdline()).endswith(name):
                    child.kill()


FAULTS = [name for name in vars(Faults) if not name.startswith("_")]


def run(seed, rows, faults, kinds=FAULTS, broken="nothing", pause=0.7, patience=120, row=0.002):
    """Returns the broken promises, and what was done. The model takes `row` seconds for each."""
    chance, events = random.Random(seed), []

    def receive(request):
        if chance.random() < 0.1:
            return Reply(500)
        events.append(json.loads(request.body))
        return Reply()

    schedule = [x for _ in range(faults) for x in chance.sample(kinds, len(kinds))][:faults]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        receiver, harm = stack.enter_context(MockServer({"/": receive})), Faults(folder, chance)
        stack.callback(lambda: harm._redis.stop())
        service = harm.service = stack.enter_context(
            instant_service(
                f"instant-{row}",
                wrapper=("tests.faults.role", str(harm.control), broken),
                store=str(folder / "store"),
                redis_url=harm.redis_url,
                trusted_hosts=json.dumps([receiver.host]),
                webhook_secret=SECRET,
                claim_seconds=str(CLAIM_SECONDS),
                recovery_seconds="1",
                grace_seconds="0.2",
            )
        )
        service.start(WORKERS[1])
        traffic = Traffic(service.api, f"{receiver.url}/", random.Random(seed))
        with ThreadPoolExecutor(5) as threads:
            callers = [threads.submit(traffic.send_jobs, 0.05) for _ in range(2)]
            callers += [threads.submit(x) for x in (traffic.watch_jobs, traffic.watch_batches)]
            callers += [threads.submit(traffic.send_batches, rows)]
            try:
                for number, name in enumerate(schedule, 1):
                    # So that the rows run among the faults, and not after them.
                    _wait_for(lambda: traffic.rows_left() < max(rows / 10, 2000), seconds=20)
                    traffic.share = number / faults
                    time.sleep(chance.uniform(0, 2 * pause))
                    getattr(harm, name)()
                    harm._restart_ended()
            finally:
                traffic.over.set()
        for caller in callers:
            caller.result()
        # A late task may reopen a webhook for a moment, so the verdict uses the same sample.
        deadline, store = time.monotonic() + patience, folder / "store"
        while (left := _left_open(store, harm.redis_url)) and time.monotonic() < deadline:
            harm._restart_ended()
            time.sleep(0.2)
        found = list(broken_promises(traffic, events, left))
    history = traffic.history
    done = {"jobs": len(history.jobs), "deleted": len(history.deleted), "webhooks": len(events)}
    done |= {"batches": len(history.batches), "rows": sum(history.batches.values())}
    return found, done | Counter(schedule)


def _wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.2)


def _left_open(store, redis_url):
    left = [str(x.relative_to(store)) for name in OPEN_FOLDERS for x in store.glob(f"{name}/*/*")]
    try:
        return left + redis.Redis.from_url(redis_url, decode_responses=True).hkeys(INDEX)
    except redis.ConnectionError:
        return ["Redis"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--faults", type=int, default=200)
    found, done = run(**vars(parser.parse_args()), patience=600)
    print(*found, done, sep="\n")
    raise SystemExit(f"{len(found)} promises were broken" if found else 0)


if __name__ == "__main__":
    main()
