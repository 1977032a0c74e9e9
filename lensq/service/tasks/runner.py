"""The `tasks` role: a Celery worker and the timers, each on its own thread."""

import logging
import threading
from collections.abc import Callable
from functools import cache

from celery.worker import WorkController

from lensq.infra.redis.client import QueueError, redis_may_fail
from lensq.infra.redis.task_queue import Task
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import HOUR
from lensq.infra.store.base import StoreError
from lensq.service.autoscale.scaler import LOOK_SECONDS, REPORT_SECONDS, Scaler
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from lensq.service.services import Services
from lensq.service.tasks.celery_app import THREADS, create_app, dispatch, name_of
from lensq.service.watch.events import take_burst

log = logging.getLogger(__name__)

FAILED_SECONDS = 1  # the least pause after a round that failed


def serve(services: Services, stop: threading.Event) -> bool:
    """Returns when `stop` is set, or False if Celery ends. What is under way may be cut off."""
    settings, running = services.settings, list[Task]()
    app, events = create_app(services, running), cache(S3Events)

    def renew() -> None:
        for task in running[:]:
            services.task_queue.renew(task)

    timers: dict[str, tuple[Callable[[], None], float]] = {
        "dispatch": (lambda: dispatch(services.task_queue, app, running), 0),
        "renewal": (renew, settings.claim_seconds / 4),
        "recovery": (lambda: recover(services), settings.recovery_seconds),
        "retention": (lambda: sweep(services), min(HOUR, settings.retention_seconds)),
    }
    if url := settings.s3_events_queue_url:
        timers["watching"] = (lambda: take_burst(services, events(url)), 0)
    if settings.ecs_services:
        scaler = Scaler(services)
        timers["scaling"] = (scaler.scale, min(settings.recovery_seconds, LOOK_SECONDS))
        timers["reporting"] = (scaler.report, REPORT_SECONDS)
    celery = WorkController(
        app,
        pool="threads",
        concurrency=sum(THREADS.values()),
        queues=[name_of(kind) for kind in THREADS],
        without_gossip=True,
        without_heartbeat=True,
        without_mingle=True,
    )
    consumer = threading.Thread(target=celery.start, daemon=True)
    consumer.start()
    for name, timer in timers.items():
        threading.Thread(target=_repeat, args=(name, *timer, stop), daemon=True).start()
    while consumer.is_alive() and not stop.wait(1):
        pass
    with redis_may_fail():
        for task in running[:]:
            services.task_queue.schedule(task)
            services.task_queue.finish(task, went_well=True)
    return stop.is_set()


def _repeat(name: str, action: Callable[[], None], seconds: float, stop: threading.Event) -> None:
    while not stop.is_set():
        pause = max(seconds, FAILED_SECONDS)
        try:
            action()
            pause = seconds
        except (StoreError, QueueError) as error:
            log.warning("%s will be tried again: %s", name, error)
        except Exception:
            log.exception("%s failed, and will be tried again", name)
        stop.wait(pause)
