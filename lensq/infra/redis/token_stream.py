"""Lines of text from a worker to whoever follows a job, over Redis pub/sub.

Any line may be lost, so followers must notice gaps. Each process has one connection, however many
jobs it tells of or follows, and no caller ever waits for Redis.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import redis
import redis.asyncio

from lensq.infra.redis.client import TIMEOUT

log = logging.getLogger(__name__)

UNHEARD_SECONDS = 2  # a follower learns the job's id only after the job is queued, so may be late
PAUSE_SECONDS = 0.01  # lines that come within this time travel together
_OPTIONS: dict[str, Any] = {
    "decode_responses": True,
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "protocol": 2,
}


class Publisher:
    def __init__(self, url: str) -> None:
        self._redis = redis.Redis.from_url(url, **_OPTIONS)
        self._changed = threading.Condition()
        self._pending: dict[str, list[str]] = {}
        threading.Thread(target=self._run, name="publish", daemon=True).start()

    def send(self, full_id: str, line: str) -> None:
        with self._changed:
            self._pending.setdefault(full_id, []).append(line)
            self._changed.notify()

    def _run(self) -> None:
        unheard_since: dict[str, float] = {}
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._pending)
                batch, self._pending = self._pending, {}
            unheard, now = self._publish(batch), time.monotonic()
            waited = {full_id: unheard_since.get(full_id, now) for full_id in unheard}
            unheard_since = {
                x: since for x, since in waited.items() if now - since < UNHEARD_SECONDS
            }
            with self._changed:
                for full_id in unheard_since:
                    self._pending[full_id] = batch[full_id] + self._pending.get(full_id, [])
            time.sleep(PAUSE_SECONDS)

    def _publish(self, batch: dict[str, list[str]]) -> list[str]:
        """Returns the full ids that nobody follows."""
        commands = self._redis.pipeline(transaction=False)
        for full_id, lines in batch.items():
            commands.publish(_channel(full_id), "\n".join(lines))
        try:
            return [x for x, heard in zip(batch, commands.execute(), strict=True) if not heard]
        except redis.RedisError as error:
            log.warning("Redis did not take the tokens of %d streams: %s", len(batch), error)
            time.sleep(1)
            return []


publisher_for = cache(Publisher)


class Follower:
    def __init__(self, url: str) -> None:
        self._url = url
        self._listeners: dict[str, list[Callable[[str], None]]] = {}
        self._changed = asyncio.Event()

    @contextmanager
    def following(self, full_id: str, listener: Callable[[str], None]) -> Iterator[None]:
        listeners = self._listeners.setdefault(_channel(full_id), [])
        listeners.append(listener)
        self._changed.set()
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[_channel(full_id)]
                self._changed.set()

    async def run(self) -> None:
        """Never returns. It connects when the first job is followed."""
        while True:
            while not self._listeners:
                self._changed.clear()
                await self._changed.wait()
            try:
                client = redis.asyncio.Redis.from_url(self._url, **_OPTIONS)
                async with client, client.pubsub() as line, asyncio.TaskGroup() as group:
                    await line.connect()
                    group.create_task(self._read(line))
                    await self._subscribe(line)
            except* (redis.RedisError, OSError) as errors:
                log.warning("streams wait for their results: %s", errors.exceptions[0])
            await asyncio.sleep(1)

    async def _subscribe(self, line: Any) -> None:
        held = set[str]()
        while True:
            self._changed.clear()
            wanted = set(self._listeners)
            if new := wanted - held:
                await line.subscribe(*new)
            if gone := held - wanted:
                await line.unsubscribe(*gone)
            held = wanted
            await self._changed.wait()

    async def _read(self, line: Any) -> None:
        while True:
            if message := await line.get_message(ignore_subscribe_messages=True, timeout=TIMEOUT):
                for listener in self._listeners.get(message["channel"], ()):
                    for text in message["data"].split("\n"):
                        listener(text)


def _channel(full_id: str) -> str:
    return f"lensq:live:{full_id}"
