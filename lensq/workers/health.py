"""What a worker knows of its own state, for its health check and the service's totals."""

import time
from collections import Counter
from dataclasses import dataclass, field

from lensq.engine.request import RequestOutput

LOOP_SECONDS = 60
LOAD_SECONDS = 3600  # weights may have to be downloaded


@dataclass(frozen=True)
class EngineStats:
    """From the engine child, about once a second. All but `kv_used` count since the last."""

    engine_busy_seconds: float
    engine_idle_seconds: float
    preemptions: int
    kv_used: float


@dataclass
class WorkerHealth:
    stuck: bool = False  # from when the engine is found so, until another has loaded
    beat_at: float | None = None  # of the worker's own loop, once that runs
    loading_since: float | None = None
    kv_used: float = 0
    counts: Counter[str] = field(default_factory=Counter)  # not yet added to the totals

    def is_healthy(self) -> bool:
        waits = ((self.beat_at, LOOP_SECONDS), (self.loading_since, LOAD_SECONDS))
        return not (self.stuck or any(at and time.monotonic() - at > most for at, most in waits))

    def hear(self, pulse: EngineStats) -> None:
        counts = dict(vars(pulse))
        self.kv_used = counts.pop("kv_used")
        self.counts.update(counts)

    def count(self, answer: RequestOutput) -> None:
        self.counts["rows"] += 1
        self.counts["prompt_tokens"] += len(answer.prompt_token_ids)
        self.counts["cached_tokens"] += answer.cached_tokens
        self.counts["output_tokens"] += sum(len(x.token_ids) for x in (answer, *answer.others))
