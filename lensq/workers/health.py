"""What a worker knows of its own state, for its health check and the service's totals."""

import time
from collections import Counter
from dataclasses import dataclass, field
from statistics import fmean

from lensq.engine.request import RequestOutput
from lensq.workers.protocol import EngineStats

LOOP_SECONDS = 60
LOAD_SECONDS = 3600  # weights may have to be downloaded


@dataclass
class EngineHealth:
    stuck: bool = False  # from when the engine freezes or overruns, until another has loaded
    loading_since: float | None = None
    kv_used: float = 0
    fallbacks: tuple[str, ...] = ()


@dataclass
class WorkerHealth:
    beat_at: float | None = None  # of the worker's own loop, once that runs
    engines: list[EngineHealth] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)  # not yet added to the totals

    def is_healthy(self) -> bool:
        """One stuck engine of several does not count: a restart would stop the others' rows."""
        waits = [(self.beat_at, LOOP_SECONDS)]
        waits += [(engine.loading_since, LOAD_SECONDS) for engine in self.engines]
        stuck = {engine.stuck for engine in self.engines} == {True}
        return not (stuck or any(at and time.monotonic() - at > most for at, most in waits))

    @property
    def kv_used(self) -> float:
        return fmean(engine.kv_used for engine in self.engines)

    @property
    def fallbacks(self) -> tuple[str, ...]:
        return tuple(part for engine in self.engines for part in engine.fallbacks)

    def add_stats(self, engine: EngineHealth, stats: EngineStats) -> None:
        counts = dict(vars(stats))
        engine.kv_used = counts.pop("kv_used")
        self.counts.update(counts)

    def count(self, answer: RequestOutput) -> None:
        self.counts["rows"] += 1
        self.counts["prompt_tokens"] += len(answer.prompt_token_ids)
        self.counts["cached_tokens"] += answer.cached_tokens
        self.counts["output_tokens"] += sum(len(x.token_ids) for x in (answer, *answer.others))
