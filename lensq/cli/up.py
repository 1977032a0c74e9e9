"""Every role on one machine, each in its own process."""

import json
import logging
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

from lensq.cli.config import CommandError, on_stop_signal, require_keys_or_loopback
from lensq.infra.logs import start_logging
from lensq.infra.processes import Tethered, python_module
from lensq.infra.redis.private_server import private_redis
from lensq.infra.settings import Settings, default_data_dir
from lensq.workers.model_choice import ModelChoice

log = logging.getLogger(__name__)

STOP_SECONDS = 5


def run_all(
    settings: Settings, choice: ModelChoice, host: str, port: int, data_dir: Path | None
) -> None:
    """Returns on Ctrl-C. If one role ends, the others are stopped."""
    require_keys_or_loopback(settings, host)
    _require_free(host, port)
    start_logging(settings.log_format)
    stop = threading.Event()
    on_stop_signal(stop.set)
    commands = {
        "tasks": [],
        "worker": ["--model", choice.model, "--device", choice.device, "--dtype", choice.dtype],
        "api": ["--host", host, "--port", str(port)],
    }
    if choice.quantize:
        commands["worker"] += ["--quantize", choice.quantize]
    with ExitStack() as stack:
        env = {
            "LENSQ_STORE": str(data_dir or settings.store or default_data_dir()),
            "LENSQ_REDIS_URL": settings.redis_url or stack.enter_context(private_redis()),
            "LENSQ_GRACE_SECONDS": "0",  # what is unfinished resumes at the next start
        }
        if choice.model not in settings.models:
            env["LENSQ_MODELS"] = json.dumps([choice.model])
        roles = {}
        for role, options in commands.items():
            own = env if role == "worker" else env | {"LENSQ_HEALTH_PORT": ""}
            roles[role] = Tethered(python_module("lensq", role, *options), env=own)
            stack.callback(roles[role].stop, STOP_SECONDS)
        log.info("the page is at http://%s:%d, and the API under /v1", host, port)
        log.info("results are kept in %s", env["LENSQ_STORE"])
        while not stop.wait(0.2):
            for role, process in roles.items():
                if process.exit_code() is not None:
                    raise CommandError(f"the {role} process ended, so the others were stopped")


def _require_free(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise CommandError(
            f"cannot listen on {host}:{port}; try another --port ({error})"
        ) from error
