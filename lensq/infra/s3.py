"""S3, through boto3's usual settings."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Self

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from lensq.infra.store import Entry, StoreError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_lock = threading.Lock()


class S3RefusalError(StoreError):
    """S3 answered no, and would again."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class S3Path:
    bucket: str
    key: str

    @classmethod
    def parse(cls, url: str) -> Self:
        """The key is taken literally, as the AWS command line takes it."""
        bucket, _, key = url[len("s3://") :].partition("/")
        return cls(bucket, key)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "S3Path":
        return S3Path(self.bucket, f"{self.key.rstrip('/')}/{name}".removeprefix("/"))

    def read(self, most: int | None = None) -> bytes:
        """The object, or no more than its first `most` bytes."""
        with s3() as client:
            try:
                body = client.get_object(
                    Bucket=self.bucket,
                    Key=self.key,
                    **({} if most is None else {"Range": f"bytes=0-{most - 1}"}),  # type: ignore[arg-type]
                )["Body"]
            except ClientError as error:
                if error.response["Error"]["Code"] == "InvalidRange":  # the object is empty
                    return b""
                raise
            return body.read()

    def list(self, after: str = "") -> Iterator[Entry]:
        """The objects whose keys start with this one."""
        with s3() as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.key, StartAfter=after):
                for item in page.get("Contents", []):
                    yield Entry(item["Key"], item["LastModified"].timestamp())


@contextmanager
def s3() -> Iterator["S3Client"]:
    """The process's client, with boto3's errors turned into ours."""
    try:
        with _lock:  # a client is safe to share, but not to make
            client = _client()
        yield client
    except ClientError as error:
        code, status = error.response["Error"]["Code"], error.response["ResponseMetadata"]
        if status["HTTPStatusCode"] >= 500 or code in _PASSING:
            raise StoreError(str(error)) from error
        raise S3RefusalError(code, str(error)) from error
    except ParamValidationError as error:
        raise S3RefusalError("InvalidName", str(error)) from error
    except NoCredentialsError as error:
        raise S3RefusalError("NoCredentials", "there are no AWS credentials") from error
    except BotoCoreError as error:
        raise StoreError(str(error)) from error


# Client errors that say nothing about the object.
_PASSING = {"ExpiredToken", "RequestTimeout", "RequestTimeTooSkewed", "TokenRefreshRequired"}


@cache
def _client() -> "S3Client":
    config = Config(
        connect_timeout=5, read_timeout=20, max_pool_connections=64, retries={"mode": "standard"}
    )
    return boto3.Session().client("s3", config=config)
