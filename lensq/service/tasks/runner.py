"""The `tasks` role: a Celery worker, the dispatcher that feeds it, and the timers.

Each has a thread of its own. Every task is safe to run twice.
"""

import logging
import threading
from collections.abc import Callable
from functools import cache

from lensq.infra.redis.client import QueueError, redis_may_fail
from lensq.infra.redis.task_queue import Task, TaskKind
from lensq.infra.s3_events import S3Events
from lensq.infra.settings import HOUR
from lensq.infra.store.base import StoreError
from lensq.service.autoscale.scaler import LOOK_SECONDS, REPORT_SECONDS, Scaler
from lensq.service.batches.advancing import advance
from lensq.service.batches.planning import plan
from lensq.service.recovery import recover
from lensq.service.retention import sweep
from lensq.service.services import Services
from lensq.service.tasks.celery_app import CeleryExecutor
from lensq.service.watch.batch_io import batch_io_for
from lensq.service.watch.events import take_burst

log = logging.getLogger(__name__)

THREADS: dict[TaskKind, int] = {"plan": 6, "advance": 16, "notify": 128}
RETRY_SECONDS = 5
IDLE_SECONDS, BUSY_SECONDS = 1.0, 0.02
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


def run_task(services: Services, kind: TaskKind, full_id: str) -> bool:
    """False if a webhook's receiver is down or overloaded."""
    if kind == "notify":
        return services.webhooks.deliver(full_id)
    (plan if kind == "plan" else advance)(services, full_id, batch_io_for)
    return True


class Dispatcher:
    """Moves due tasks from the task queue to Celery, and runs those that Celery delivers."""

    def __init__(self, services: Services) -> None:
        self.executor = CeleryExecutor(str(services.settings.redis_url), THREADS, self._run)
        self._services, self._queue = services, services.task_queue
        self._running: list[Task] = []  # in this process
        self._sent = set(THREADS)  # the kinds that may still have tasks waiting in Celery

    def dispatch(self) -> None:
        """One round, and the wait for the next. Each kind has threads that no other can take."""
        wait = IDLE_SECONDS
        for kind, threads in THREADS.items():
            if not (unstarted := self.executor.unstarted(kind) if kind in self._sent else 0):
                self._sent.discard(kind)
            room = threads - unstarted - sum(task.kind == kind for task in self._running[:])
            tasks, later = self._queue.take(kind, room) if room > 0 else ([], BUSY_SECONDS)
            wait = min(wait, later)
            for task in tasks:
                self._sent.add(kind)
                self.executor.send(task)
        if wait > 0:
            self._queue.wait(wait)

    def renew(self) -> None:
        for task in self._running[:]:
            self._queue.renew(task)

    def hand_back(self) -> None:
        """Let another process run the unfinished tasks at once."""
        with redis_may_fail():
            for task in self._running[:]:
                self._queue.schedule(task)
                self._queue.finish(task, went_well=True)

    def _run(self, task: Task) -> None:
        went_well = False
        self._running.append(task)
        try:
            went_well = run_task(self._services, task.kind, task.full_id)
        except (StoreError, QueueError) as error:
            log.warning("%s of %s will be tried again: %s", task.kind, task.full_id, error)
            with redis_may_fail():
                self._queue.schedule(task, RETRY_SECONDS)
        except Exception:
            log.exception("%s of %s failed, and will be tried again", task.kind, task.full_id)
        finally:
            self._running.remove(task)
            with redis_may_fail():
                self._queue.finish(task, went_well)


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
