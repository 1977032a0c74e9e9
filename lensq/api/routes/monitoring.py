"""Health, and totals for the whole service. They need no key, and name no tenant."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from lensq.api.dependencies import AppServices
from lensq.infra.redis.client import QueueError
from lensq.infra.redis.fleet import SERVICE
from lensq.protocol.errors import JobError
from lensq.service.autoscale.backlog import backlog
from lensq.service.services import Services

router = APIRouter()

GAUGES = {
    "backlog_rows": "Open jobs, and rows of batches that have no result",
    "oldest_job_seconds": "Age of the oldest open single job",
    "stalled_batch_seconds": "The longest that an open batch has gone without a result",
    "workers": "Live workers",
    "fallback_workers": "Live workers on which a kernel, the graphs or overlap failed its check",
    "kv_used_ratio": "Mean share of the workers' KV caches that is held",
}
COUNTERS = {
    "rows": "Jobs and rows that the engine has answered",
    "prompt_tokens": "Their prompts' tokens",
    "cached_tokens": "Of those, the ones found in the prefix cache",
    "output_tokens": "Tokens made",
    "preemptions": "Sequences that had to give up their KV blocks",
    "engine_busy_seconds": "Time that engines spent on steps",
    "engine_idle_seconds": "Time that engines had nothing to do",
}


@router.get("/healthz")
async def alive() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/readyz")
def ready(services: AppServices) -> dict[str, str]:
    """A job is accepted once the store has it, so Redis and the workers are not asked."""
    services.store.check()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
def metrics(services: AppServices) -> Response:
    try:
        return Response(generate_latest(_Totals(services)), media_type=CONTENT_TYPE_LATEST)
    except QueueError as error:
        raise JobError("queue_unavailable", "Redis, which holds the totals, is down") from error


@dataclass
class _Totals(Collector):
    services: Services

    def collect(self) -> Iterator[Metric]:
        fleet, values = self.services.fleet, dict[str, dict[str, float]]()
        for model, left in backlog(self.services).items():
            values[model] = fleet.totals(model) | {
                "backlog_rows": left.rows,
                "oldest_job_seconds": left.oldest_seconds,
                "stalled_batch_seconds": left.stalled_seconds,
                "workers": left.workers,
                "fallback_workers": len(fleet.fallbacks(model)),
                "kv_used_ratio": fmean(fleet.kv_used(model) or [0]),
            }
        for name, meaning in (GAUGES | COUNTERS).items():
            kind = GaugeMetricFamily if name in GAUGES else CounterMetricFamily
            family = kind(f"lensq_{name}", meaning, labels=["model"])
            for model, found in values.items():
                family.add_metric([model], found.get(name, 0))
            yield family
        failures = fleet.totals(SERVICE).get("webhook_failures", 0)
        yield CounterMetricFamily("lensq_webhook_failures", "Tries that failed", failures)
