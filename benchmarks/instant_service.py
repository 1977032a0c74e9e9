"""Every role of a deployment on this machine, with the instant model."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx2

from examples.local_service import free_port, wait_until_ready
from lensq.infra.processes import Tethered, python_module
from lensq.infra.redis.private_server import private_redis


@dataclass
class Service:
    api: httpx2.Client
    env: dict[str, str]
    roles: dict[str, Tethered]
    wrapper: tuple[str, ...]  # a module, and its arguments, that runs each role's module

    def start(self, role: str) -> None:
        """`role` is api, tasks, or worker with any suffix. One of that name is killed first."""
        self.kill(role)
        commands = {
            "api": ["lensq", "api", "--port", str(self.api.base_url.port)],
            "tasks": ["lensq", "tasks"],
        }
        command = python_module(*self.wrapper, *commands.get(role, ["benchmarks.instant"]))
        self.roles[role] = Tethered(command, env=self.env)

    def kill(self, *roles: str) -> None:
        for role in roles:
            if process := self.roles.pop(role, None):
                process.stop()


@contextmanager
def instant_service(
    model: str = "instant", wrapper: tuple[str, ...] = (), **settings: str
) -> Iterator[Service]:
    """On a temporary folder and a private Redis, unless `settings` name others."""
    with ExitStack() as stack:
        env = {
            "LENSQ_STORE": stack.enter_context(tempfile.TemporaryDirectory()),
            "LENSQ_REDIS_URL": settings.get("redis_url") or stack.enter_context(private_redis()),
            "LENSQ_MODELS": json.dumps([model]),
            "PYTHONPATH": str(Path(__file__).parents[1]),
            **{f"LENSQ_{name.upper()}": value for name, value in settings.items()},
        }
        url = f"http://127.0.0.1:{free_port()}"
        api = stack.enter_context(httpx2.Client(base_url=url, timeout=600, trust_env=False))
        service = Service(api, env, {}, wrapper)
        stack.callback(lambda: service.kill(*service.roles))
        for role in ("api", "tasks", "worker"):
            service.start(role)
        wait_until_ready(api, service.roles["api"])
        yield service
