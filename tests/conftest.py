import logging
import os
import secrets
from functools import cache

import boto3
import pytest
import redis
import torch
from hypothesis import settings
from moto.server import ThreadedMotoServer

from examples.local_service import free_port
from lensq.infra.redis.private_server import private_redis

pytest.register_assert_rewrite("tests.support")

S3_PORT = free_port()

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported

for name in [name for name in os.environ if name.startswith(("LENSQ_", "AWS_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{S3_PORT}",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """From the name of a tiny model, or "real", to what `--model` takes."""
    from benchmarks.random_models.checkpoints import RandomCheckpoint
    from benchmarks.random_models.sizes import TINY

    @cache
    def model(name):
        if name == "real":
            return "HuggingFaceTB/SmolVLM-256M-Instruct"
        return RandomCheckpoint(tmp_path_factory.mktemp(name), TINY[name]).save()

    return model


@pytest.fixture(scope="session")
def tiny(models):
    return models("smolvlm")


@pytest.fixture(scope="session")
def real(models):
    return models("real")


@pytest.fixture(scope="session")
def s3():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", S3_PORT, verbose=False)
    server.start()
    yield boto3.client("s3")
    server.stop()


@pytest.fixture
def bucket(s3):
    name = f"bucket-{secrets.token_hex(4)}"
    s3.create_bucket(Bucket=name)
    return name


@pytest.fixture(scope="session")
def redis_server():
    with private_redis() as url:
        yield url


@pytest.fixture
def redis_url(redis_server):
    redis.Redis.from_url(redis_server).flushall()
    return redis_server
