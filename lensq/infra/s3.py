"""S3, through boto3's usual settings."""

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import IO, TYPE_CHECKING, Any, Self

from botocore.exceptions import BotoCoreError, ClientError, NoCredentialsError, ParamValidationError

from lensq.infra.store.base import StoreError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

TOO_LARGE = "TooLarge"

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

    def __truediv__(self, name: str) -> S3Path:
        return S3Path(self.bucket, f"{self.key.rstrip('/')}/{name}".removeprefix("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def folders(self) -> list[S3Path]:
        """Those that hold it, nearest first. Each key ends in a slash, or is empty."""
        ends = [n + 1 for n, letter in enumerate(self.key) if letter == "/"]
        return [S3Path(self.bucket, self.key[:end]) for end in (*reversed(ends), 0)]

    def read(
        self, most: int | None = None, start: int = 0, etag: str | None = None, whole: bool = False
    ) -> bytes:
        """No more than `most` bytes from `start`. With an `etag`, only from that very object.

        If only the `whole` will do, a larger object raises `S3RefusalError` before it is read.
        """
        options: dict[str, Any] = {"IfMatch": etag} if etag else {}
        if most is not None:
            options["Range"] = f"bytes={start}-{start + most - 1}"
        with s3() as client:
            try:
                found = client.get_object(Bucket=self.bucket, Key=self.key, **options)
            except ClientError as error:
                if error.response["Error"]["Code"] == "InvalidRange":  # the object is empty
                    return b""
                raise
            with closing(found["Body"]) as body:
                size = int(found.get("ContentRange", "0").rpartition("/")[2])
                if whole and size > found["ContentLength"]:
                    raise S3RefusalError(TOO_LARGE, f"{self} has {size:,} bytes")
                return body.read()

    def head(self) -> S3Object | None:
        try:
            with s3() as client:
                found = client.head_object(Bucket=self.bucket, Key=self.key)
        except S3RefusalError as refusal:
            if refusal.code in ("404", "NoSuchKey", "NoSuchBucket"):
                return None
            self.read(1)  # an answer to HEAD has no body, so only a GET says whether it will last
            raise StoreError(str(refusal)) from refusal
        modified = int(found["LastModified"].timestamp())
        return S3Object(self, found["ETag"], found["ContentLength"], modified, found["Metadata"])

    def look(self) -> S3Object | None:
        """As `head`. An object that S3 will not show has no ETag, and reading it will say why."""
        try:
            return self.head()
        except S3RefusalError:
            return S3Object(self)

    def write(self, data: bytes, **options: Any) -> None:
        with s3() as client:
            client.put_object(Bucket=self.bucket, Key=self.key, Body=data, **options)

    def replace(self, old: S3Object | None, data: bytes, metadata: dict[str, str]) -> bool:
        """Write JSON, unless the object is no longer `old`."""
        condition: dict[str, Any] = {"IfMatch": old.etag} if old else {"IfNoneMatch": "*"}
        try:
            self.write(data, Metadata=metadata, ContentType="application/json", **condition)
        except S3RefusalError as refusal:
            if refusal.code in ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey"):
                return False
            raise
        return True

    def upload(self, content: IO[bytes], metadata: dict[str, str]) -> None:
        with s3() as client:
            client.upload_fileobj(content, self.bucket, self.key, {"Metadata": metadata})

    def delete(self) -> None:
        with s3() as client:
            client.delete_object(Bucket=self.bucket, Key=self.key)

    def list(self, after: str = "") -> Iterator[S3Object]:
        """The objects whose keys start with this one."""
        with s3() as client:
            pages = client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=self.bucket, Prefix=self.key, StartAfter=after):
                for item in page.get("Contents", []):
                    path, modified = S3Path(self.bucket, item["Key"]), item["LastModified"]
                    yield S3Object(path, item["ETag"], item["Size"], int(modified.timestamp()))


@dataclass(frozen=True)
class S3Object:
    path: S3Path
    etag: str = ""
    size: int = 0
    modified: int = 0  # Unix seconds
    metadata: dict[str, str] = field(default_factory=dict)  # a listing has none

    @property
    def version(self) -> str:
        """Changes with every upload, even back to earlier content."""
        return f"{self.etag} {self.modified}"


@contextmanager
def s3() -> Iterator[S3Client]:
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
def _client() -> S3Client:
    import boto3  # it is slow to import, and a service on one machine may never need it
    from botocore.config import Config

    config = Config(
        connect_timeout=5, read_timeout=20, max_pool_connections=64, retries={"mode": "standard"}
    )
    return boto3.Session().client("s3", config=config)
