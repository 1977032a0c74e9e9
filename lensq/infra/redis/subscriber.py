"""Any number of Redis pub/sub channels on one connection, for asyncio."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import redis.asyncio

from lensq.infra.redis.client import OPTIONS, TIMEOUT, QueueError

log = logging.getLogger(__name__)


class Subscriber:
    """Messages that are published while it is disconnected are lost."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._listeners: dict[str, list[Callable[[str], None]]] = {}
        self._changed = asyncio.Event()

    @contextmanager
    def listening(self, channel: str, listener: Callable[[str], None]) -> Iterator[None]:
        """The listener gets each line of each message."""
        listeners = self._listeners.setdefault(channel, [])
        listeners.append(listener)
        self._changed.set()
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[channel]
                self._changed.set()

    async def run(self) -> None:
        """Never returns. It reconnects after an outage, and logs each outage once."""
        is_down = False
        while True:
            try:
                client = redis.asyncio.Redis.from_url(self._url, **OPTIONS)
                async with client, client.pubsub() as pubsub, asyncio.TaskGroup() as group:
                    await pubsub.connect()
                    is_down = False
                    group.create_task(self._read(pubsub))
                    await self._subscribe(pubsub)
            except* (QueueError, OSError) as errors:
                if not is_down:
                    log.warning("waiting callers will poll the store: %s", errors.exceptions[0])
                is_down = True
            await asyncio.sleep(1)

    async def _subscribe(self, pubsub: Any) -> None:
        held = set[str]()
        while True:
            self._changed.clear()
            wanted = set(self._listeners)
            if new := wanted - held:
                await pubsub.subscribe(*new)
            if gone := held - wanted:
                await pubsub.unsubscribe(*gone)
            held = wanted
            await self._changed.wait()

    async def _read(self, pubsub: Any) -> None:
        while True:
            if message := await pubsub.get_message(ignore_subscribe_messages=True, timeout=TIMEOUT):
                for listener in self._listeners.get(message["channel"], ()):
                    for text in message["data"].split("\n"):
                        listener(text)
