"""A connection to Redis, and scripts to run on it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import redis
from redis.exceptions import RedisError as QueueError

__all__ = ["OPTIONS", "TIMEOUT", "QueueError", "RedisClient", "redis_may_fail"]

log = logging.getLogger(__name__)

TIMEOUT = 5  # seconds; a blocking read must be shorter
OPTIONS: dict[str, Any] = {
    "decode_responses": True,
    "socket_timeout": TIMEOUT,
    "socket_connect_timeout": TIMEOUT,
    "protocol": 2,
}


class RedisClient:
    def __init__(self, url: str, prelude: str = "") -> None:
        """`prelude` is Lua that every script starts with."""
        self._redis: Any = redis.Redis.from_url(url, max_connections=1024, **OPTIONS)
        self._script = cache(lambda script: self._redis.register_script(prelude + script))

    def _run(self, script: str, *arguments: str | float) -> Any:
        return self._script(script)(args=arguments)


@contextmanager
def redis_may_fail() -> Iterator[None]:
    """The store already has the truth, and recovery or a worker will bring Redis in line."""
    try:
        yield
    except QueueError as error:
        log.warning("Redis did not answer: %s", error)
