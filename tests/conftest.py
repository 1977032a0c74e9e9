import os
import secrets

import boto3
import pytest
import redis
import torch
from hypothesis import settings
from moto.server import ThreadedMotoServer

from examples.local_service import free_port
from lensq.infra.private_redis import private_redis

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
def tiny(tmp_path_factory):
    from benchmarks.random_checkpoint import TINY, save_random_checkpoint

    return str(save_random_checkpoint(tmp_path_factory.mktemp("tiny"), TINY))


@pytest.fixture(scope="session")
def real():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(scope="session")
def s3():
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
