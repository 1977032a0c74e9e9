"""One service with the tiny model, for the tests of client, commands, page and docs."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import boto3
import httpx2
import pytest

import lensq
from examples.local_service import free_port, local_service, wait_until_ready
from lensq.infra.processes import Tethered, python_module
from lensq.infra.redis.private_server import private_redis
from tests.support.http_mock import SECRET

IDLE = "idle"  # a model that is served, and has no worker
GRANTED = "s3://photos/acme"
TENANTS = {
    "acme": {"api_keys": ["key"], "s3_prefixes": [GRANTED]},
    "other": {"api_keys": ["other"]},
}
FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

_running = []  # each folder's conftest makes a fixture of its own, and they share the first's


@dataclass(frozen=True)
class Service:
    url: str  # needs no key
    keyed_url: str  # a second API on the same store, with `TENANTS`
    hook_port: int
    store: Path


@pytest.fixture(scope="session")
def service(tiny, s3, tmp_path_factory):
    with ExitStack() as stack:
        if not _running:
            s3.create_bucket(Bucket="photos")
            _running.append(_start(stack, tiny, tmp_path_factory.mktemp("store")))
        yield _running[0]


@pytest.fixture
def client(service):
    with lensq.Client(service.url) as client:
        yield client


def _start(stack, model, store):
    port, hook_port = free_port(), free_port()
    queue = boto3.client("sqs").create_queue(QueueName="lensq-events")["QueueUrl"]
    env = {
        "LENSQ_STORE": str(store),
        "LENSQ_REDIS_URL": stack.enter_context(private_redis()),
        "LENSQ_MODELS": json.dumps([str(model), IDLE]),
        "LENSQ_WEBHOOK_SECRET": SECRET,
        "LENSQ_TRUSTED_HOSTS": json.dumps([f"127.0.0.1:{hook_port}"]),
        "LENSQ_S3_EVENTS_QUEUE_URL": queue,
    }
    keys = {"LENSQ_TENANTS": json.dumps(TENANTS)}
    keyed = Tethered(python_module("lensq", "api", "--port", str(port)), env=env | keys)
    stack.callback(keyed.stop)
    api = stack.enter_context(local_service("--dtype", "float32", env=env))
    with httpx2.Client(base_url=f"http://127.0.0.1:{port}") as keyed_api:
        wait_until_ready(keyed_api, keyed)
    return Service(str(api.base_url), f"http://127.0.0.1:{port}", hook_port, store)
