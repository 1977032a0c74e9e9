"""The `tasks` role: a Celery worker and the timers, each on its own thread."""

import logging
import threading
from collections.abc import Callable
from functools import cache

from lensq.infra.redis.client import QueueError
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import HOUR
from lensq.infra.store.base import StoreError
from lensq.service.autoscale.scaler import LOOK_SECONDS, REPORT_SECONDS, Scaler
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from lensq.service.services import Services
from lensq.service.tasks.dispatcher import Dispatcher
from lensq.service.watch.events import take_burst

log = logging.getLogger(__name__)

FAILED_SECONDS = 1  # the least pause after a round that failed


def serve(services: Services, stop: threading.Event) -> bool:
    """Returns when `stop` is set, or False if Celery ends. What is under way may be cut off."""
    settings, dispatcher, events = services.settings, Dispatcher(services), cache(S3Events)
    timers: dict[str, tuple[Callable[[], None], float]] = {
        "dispatch": (dispatcher.dispatch, 0),
        "renewal": (dispatcher.renew, settings.claim_seconds / 4),
        "recovery": (lambda: recover(services), settings.recovery_seconds),
        "retention": (lambda: sweep(services), min(HOUR, settings.retention_seconds)),
    }
    if url := settings.s3_events_queue_url:
        timers["watching"] = (lambda: take_burst(services, events(url)), 0)
    if settings.ecs_services:
        scaler = Scaler(services)
        timers["scaling"] = (scaler.scale, min(settings.recovery_seconds, LOOK_SECONDS))
        timers["reporting"] = (scaler.report, REPORT_SECONDS)
    consumer = dispatcher.executor.start()
    for name, timer in timers.items():
        threading.Thread(target=_repeat, args=(name, *timer, stop), daemon=True).start()
    while consumer.is_alive() and not stop.wait(1):
        pass
    dispatcher.hand_back()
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
