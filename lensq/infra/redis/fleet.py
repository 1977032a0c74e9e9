"""What the whole service is doing, as its processes tell Redis. None of it must be kept."""

import json
import time
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from typing import Any

from lensq.infra.redis.client import RedisClient

BATCHES = "lensq:fleet:batches"
SERVICE = ""  # in place of a model, for totals that belong to none


@dataclass(frozen=True)
class OpenBatch:
    model: str
    rows: int  # that have no result yet
    last_result_at: float


class Fleet(RedisClient):
    """A report counts until its `seconds` are over. Methods raise `QueueError`."""

    def add(self, model: str, counts: Mapping[str, float]) -> None:
        with self._redis.pipeline() as together:
            for name, count in counts.items():
                together.hincrbyfloat(f"lensq:fleet:totals:{model}", name, count)
            together.execute()

    def totals(self, model: str) -> dict[str, float]:
        found = self._redis.hgetall(f"lensq:fleet:totals:{model}")
        return {name: float(count) for name, count in found.items()}

    def report_worker(
        self,
        model: str,
        worker: str,
        kv_used: float,
        seconds: float,
        fallbacks: tuple[str, ...] = (),
    ) -> None:
        self._report(f"lensq:fleet:workers:{model}", worker, kv_used, seconds)
        if fallbacks:
            self._report(f"lensq:fleet:fallbacks:{model}", worker, fallbacks, seconds)

    def fallbacks(self, model: str) -> list[list[str]]:
        """For each live worker that has any, the parts of its engine that run as plain PyTorch."""
        return self._reports(f"lensq:fleet:fallbacks:{model}")

    def workers(self, model: str) -> int:
        return len(self.kv_used(model))

    def kv_used(self, model: str) -> list[float]:
        """For each live worker, the share of its KV cache that is held."""
        return self._reports(f"lensq:fleet:workers:{model}")

    def report_batch(self, full_id: str, batch: OpenBatch, seconds: float) -> None:
        self._report(BATCHES, full_id, astuple(batch), seconds)

    def forget_batch(self, full_id: str) -> None:
        self._redis.hdel(BATCHES, full_id)

    def batches(self) -> list[OpenBatch]:
        return [OpenBatch(*fields) for fields in self._reports(BATCHES)]

    def _report(self, key: str, name: str, value: object, seconds: float) -> None:
        self._redis.hset(key, name, json.dumps([time.time() + seconds, value]))

    def _reports(self, key: str) -> list[Any]:
        found = {name: json.loads(text) for name, text in self._redis.hgetall(key).items()}
        if lapsed := {name for name, (until, _) in found.items() if until < time.time()}:
            self._redis.hdel(key, *lapsed)
        return [value for name, (_, value) in found.items() if name not in lapsed]
