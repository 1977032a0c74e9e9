"""Lines of text from a worker to the API that streams a job, over Redis pub/sub.

Any line may be lost, so listeners must notice gaps. A process has one connection for all of its
jobs, and no caller ever waits for Redis.
"""

import logging
import threading
import time
from functools import cache
from queue import SimpleQueue

import redis

from lensq.infra.redis.client import OPTIONS

log = logging.getLogger(__name__)

UNHEARD_SECONDS = 2  # a listener learns the job's id only after the job is queued, so may be late
PAUSE_SECONDS = 0.01  # lines that come within this time travel together


class Publisher:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(url, **OPTIONS)
        self._lines = SimpleQueue[tuple[str, str]]()
        threading.Thread(target=self._run, name="publish", daemon=True).start()

    def send(self, full_id: str, line: str) -> None:
        self._lines.put((full_id, line))

    def _run(self) -> None:
        pending, unheard_since = dict[str, list[str]](), dict[str, float]()
        while True:
            while not pending or not self._lines.empty():
                full_id, line = self._lines.get()
                pending.setdefault(full_id, []).append(line)
            unheard, now = self._publish(pending), time.monotonic()
            since = {full_id: unheard_since.get(full_id, now) for full_id in unheard}
            unheard_since = {x: at for x, at in since.items() if now - at < UNHEARD_SECONDS}
            pending = {full_id: pending[full_id] for full_id in unheard_since}
            time.sleep(PAUSE_SECONDS)

    def _publish(self, batch: dict[str, list[str]]) -> list[str]:
        """Returns the full ids that nobody listens to."""
        commands = self._redis.pipeline(transaction=False)
        for full_id, lines in batch.items():
            commands.publish(token_channel(full_id), "\n".join(lines))
        try:
            return [x for x, heard in zip(batch, commands.execute(), strict=True) if not heard]
        except redis.RedisError as error:
            log.warning("Redis did not take the tokens of %d streams: %s", len(batch), error)
            time.sleep(1)
            return []


publisher_for = cache(Publisher)


def token_channel(full_id: str) -> str:
    return f"lensq:live:{full_id}"
