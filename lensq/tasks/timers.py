"""Run recovery and retention on their schedules, each on its own thread."""

import logging
import threading
from collections.abc import Callable

from lensq.infra.queue import QueueError
from lensq.infra.settings import HOUR
from lensq.infra.store import StoreError
from lensq.jobs.life import Jobs
from lensq.jobs.upkeep import recover, sweep

log = logging.getLogger(__name__)


def run_timers(jobs: Jobs, stop: threading.Event) -> None:
    """Returns when `stop` is set. A round that is under way may be cut off at any point."""
    for task, seconds in (
        (recover, jobs.settings.recovery_seconds),
        (sweep, min(HOUR, jobs.settings.retention_seconds)),
    ):
        threading.Thread(target=_repeat, args=(task, jobs, seconds, stop), daemon=True).start()
    stop.wait()


def _repeat(
    task: Callable[[Jobs], None], jobs: Jobs, seconds: float, stop: threading.Event
) -> None:
    while not stop.is_set():
        try:
            task(jobs)
        except (StoreError, QueueError) as error:
            log.warning("%s will be tried again: %s", task.__name__, error)
        except Exception:
            log.exception("%s failed, and will be tried again", task.__name__)
        stop.wait(seconds)
