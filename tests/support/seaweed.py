"""SeaweedFS's S3 server on loopback: unlike moto, it makes a conditional write atomic."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from examples.local_service import free_port
from lensq.infra.processes import Tethered
from tests.support.waiting import eventually


@contextmanager
def seaweed_client(folder):
    if not (program := shutil.which("weed")):
        pytest.skip("SeaweedFS's `weed` is not on PATH")
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": "testing"}
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ("master", "volume", "filer", "s3")
    ports = {f"{part}.{kind}": free_port() for part in parts for kind in ("port", "port.grpc")}
    options = {
        **ports,
        "ip": "127.0.0.1",
        "dir": folder,
        "s3": "true",
        "s3.config": folder / "s3.json",
        "master.peers": "none",
        "master.telemetry": "false",
        "s3.port.iceberg": 0,
        "master.volumeSizeLimitMB": 16,
        "volume.max": 32,
        **{f"{part}.localSocket": folder / f"{part}.sock" for part in parts[2:]},
    }
    command = [program, f"-logdir={folder}", "server", *(f"-{k}={v}" for k, v in options.items())]
    server = Tethered(command, stdout=subprocess.DEVNULL)
    endpoint, config = f"http://127.0.0.1:{ports['s3.port']}", Config(retries={"max_attempts": 0})
    client = boto3.client("s3", endpoint_url=endpoint, config=config)

    def write(number):
        return client.put_object(Bucket="contract", Key=f"ready/{number}", Body=b"x" * 9999)

    def is_ready():
        """Soon after it starts, it takes one write, but stalls or fails several at once."""
        assert server.exit_code() is None
        with suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket="contract")
        with suppress(BotoCoreError, ClientError), ThreadPoolExecutor(8) as threads:
            return write(0) and all(threads.map(write, range(24)))

    try:
        eventually(is_ready)
        yield client
    finally:
        server.stop()
