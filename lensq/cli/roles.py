"""The three roles of a deployment, which meet in one store and one Redis."""

import asyncio
import gc
import logging
import os
import threading

from lensq.cli.config import (
    CommandError,
    choose_model,
    on_stop_signal,
    read_settings,
    require_keys_or_loopback,
)
from lensq.infra.health import serve_health
from lensq.infra.logs import start_logging
from lensq.infra.processes import work_in_long_turns
from lensq.infra.store.base import StoreError, UnsafeStoreError
from lensq.service.services import Services

log = logging.getLogger(__name__)


def run_api(host: str, port: int) -> None:
    from lensq.api.app import Server

    services = _connect()
    require_keys_or_loopback(services.settings, host)
    Server(services, host, port).run()


def run_worker(
    model: str | None, device: str | None, dtype: str, quantize: str | None = None
) -> None:
    import uvloop

    from lensq.workers.health import WorkerHealth
    from lensq.workers.worker import serve

    services = _connect()
    if "models" in services.settings.model_fields_set and not services.settings.served(model):
        raise CommandError(f"{model} is not in LENSQ_MODELS, so no job would reach this worker")

    health = WorkerHealth()
    if port := services.settings.health_port:
        serve_health(port, health.is_healthy)

    async def work() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        on_stop_signal(lambda: loop.call_soon_threadsafe(stop.set))
        await serve(
            services, choose_model(services.settings, model, device, dtype, quantize), health, stop
        )

    uvloop.run(work())


def run_tasks() -> None:
    from lensq.service.tasks.runner import serve

    stop = threading.Event()
    on_stop_signal(stop.set)
    services = _connect()
    if port := services.settings.health_port:
        serve_health(port, lambda: True)  # it ends if Celery does
    stopped = serve(services, stop)
    os._exit(0 if stopped else 1)  # a normal exit would wait for every task that is under way


def _connect() -> Services:
    settings = read_settings()
    if not (settings.store and settings.redis_url):
        raise CommandError(
            "set LENSQ_STORE and LENSQ_REDIS_URL; or, on one machine, use `lensq up`"
        )
    start_logging(settings.log_format)
    work_in_long_turns()
    gc.freeze()  # what was imported stays, and rows come and go by the thousand
    gc.set_threshold(20_000)
    services = Services.connect(settings)
    try:
        services.store.check()
    except UnsafeStoreError:
        raise
    except StoreError as error:  # it is checked again before the first write
        log.warning("the store does not answer yet: %s", error)
    return services
