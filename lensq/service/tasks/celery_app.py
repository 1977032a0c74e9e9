"""The Celery tasks. A message carries only ids, and every task is safe to run twice."""

import logging
import ssl
from collections.abc import Callable

from celery import Celery
from kombu.exceptions import OperationalError

from lensq.infra.redis.client import TIMEOUT, QueueError, redis_may_fail
from lensq.infra.redis.task_queue import Task, TaskKind, TaskQueue
from lensq.infra.store.base import StoreError
from lensq.service.batches.advancing import advance
from lensq.service.batches.planning import plan
from lensq.service.services import Services

log = logging.getLogger(__name__)

THREADS: dict[TaskKind, int] = {"plan": 6, "advance": 16, "notify": 128}
RETRY_SECONDS = 5


def name_of(kind: TaskKind) -> str:
    """Of its Celery task, and of that task's queue."""
    return f"lensq:celery:{kind}"


def create_app(services: Services, running: list[Task]) -> Celery:
    """`running` holds the tasks that this process is at."""
    url = str(services.settings.redis_url)
    app = Celery("lensq", broker=url.replace("unix://", "redis+socket://"))
    app.set_default()  # where the pool's threads look their tasks up
    app.conf.update(
        broker_use_ssl=url.startswith("rediss://") and {"ssl_cert_reqs": ssl.CERT_REQUIRED},
        broker_transport_options={"socket_timeout": TIMEOUT, "socket_connect_timeout": TIMEOUT},
        broker_connection_max_retries=None,
        task_ignore_result=True,
        task_publish_retry=False,  # the task queue hands out again what was lost
        worker_enable_remote_control=False,
        worker_hijack_root_logger=False,
        worker_redirect_stdouts=False,
    )
    actions: dict[TaskKind, Callable[[str], bool | None]] = {
        "plan": lambda full_id: plan(services, full_id),
        "advance": lambda full_id: advance(services, full_id),
        "notify": services.webhooks.deliver,
    }

    def run(kind: TaskKind, full_id: str, lane: str) -> None:
        task, went_well = Task(kind, full_id, lane), False
        running.append(task)
        try:
            went_well = actions[kind](full_id) is not False
        except (StoreError, QueueError) as error:
            log.warning("%s of %s will be tried again: %s", kind, full_id, error)
            with redis_may_fail():
                services.task_queue.schedule(task, RETRY_SECONDS)
        except Exception:
            log.exception("%s of %s failed, and will be tried again", kind, full_id)
        finally:
            running.remove(task)
            with redis_may_fail():
                services.task_queue.finish(task, went_well)

    for kind in actions:
        app.task(name=name_of(kind), shared=False)(run)
    return app


IDLE_SECONDS, BUSY_SECONDS = 1.0, 0.02


def dispatch(task_queue: TaskQueue, app: Celery, running: list[Task]) -> None:
    """One round, and the wait for the next. Each kind has threads that the others cannot take."""
    wait = IDLE_SECONDS
    for kind, threads in THREADS.items():
        name = name_of(kind)
        room = threads - sum(task.kind == kind for task in running[:]) - task_queue.unstarted(name)
        tasks, later = task_queue.take(kind, room) if room > 0 else ([], BUSY_SECONDS)
        wait = min(wait, later)
        for task in tasks:
            try:
                app.send_task(name, (kind, task.full_id, task.lane), queue=name)
            except OperationalError as error:
                raise QueueError(str(error)) from error
    if wait > 0:
        task_queue.wait(wait)
