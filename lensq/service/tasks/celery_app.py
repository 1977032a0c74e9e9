"""The only file that knows Celery, which carries tasks to a pool of threads and runs them.

Delays, retries, merging of repeats and fairness are the task queue's work. Messages hold only ids.
"""

import ssl
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from celery import Celery
from kombu.exceptions import OperationalError

from lensq.infra.redis.client import TIMEOUT, QueueError
from lensq.infra.redis.task_queue import Task, TaskKind


class CeleryExecutor:
    """Each kind of task has a Celery queue. Methods raise `QueueError`."""

    def __init__(
        self, url: str, threads: Mapping[TaskKind, int], run: Callable[[Task], None]
    ) -> None:
        self._threads = threads
        self._app = app = Celery("lensq", broker=url.replace("unix://", "redis+socket://"))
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

        def receive(kind: TaskKind, full_id: str, concurrency_key: str) -> None:
            run(Task(kind, full_id, concurrency_key))

        for kind in threads:
            app.task(name=_name_of(kind), shared=False)(receive)

    def start(self) -> threading.Thread:
        """Start a Celery worker on a thread, which ends only if the worker fails."""
        worker = self._app.WorkController(
            pool="threads",
            concurrency=sum(self._threads.values()),
            queues=[_name_of(kind) for kind in self._threads],
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        (thread := threading.Thread(target=worker.start, daemon=True)).start()
        return thread

    def send(self, task: Task) -> None:
        name = _name_of(task.kind)
        with _as_queue_error():
            self._app.send_task(name, (task.kind, task.full_id, task.concurrency_key), queue=name)

    def unstarted(self, kind: TaskKind) -> int:
        """How many tasks were sent, by any process, that no Celery worker has taken yet."""
        with _as_queue_error(), self._app.connection_or_acquire() as connection:
            return int(connection.default_channel.queue_declare(_name_of(kind)).message_count)


def _name_of(kind: TaskKind) -> str:
    """Of its Celery task, and of that task's queue."""
    return f"lensq:celery:{kind}"


@contextmanager
def _as_queue_error() -> Iterator[None]:
    try:
        yield
    except OperationalError as error:
        raise QueueError(str(error)) from error
