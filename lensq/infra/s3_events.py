"""The objects that S3 reports as new, through SQS. Reports may repeat, and come in any order."""

import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched
from urllib.parse import unquote_plus

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from pydantic import AliasPath, BaseModel, Field, ValidationError

from lensq.infra.s3 import S3Path
from lensq.infra.store.base import StoreError

log = logging.getLogger(__name__)

PAGE = 10  # the most that SQS sends or deletes in one call
POLL_SECONDS = 20
HIDDEN_SECONDS = 60  # a message that is not deleted comes again after this long
QUIET_SECONDS, BURST_SECONDS, BURST_MESSAGES = 1, 10, 1000


class _Record(BaseModel):
    name: str = Field(alias="eventName")
    bucket: str = Field(validation_alias=AliasPath("s3", "bucket", "name"))
    key: str = Field(validation_alias=AliasPath("s3", "object", "key"))


class _Body(BaseModel):
    records: list[_Record] | None = Field(default=None, alias="Records")
    event: str | None = Field(default=None, alias="Event")


@dataclass(frozen=True)
class SqsMessage:
    receipt: str
    created: list[S3Path]


class S3Events:
    """Methods raise `StoreError`."""

    def __init__(self, queue_url: str) -> None:
        region = re.match(r"https://sqs\.([a-z0-9-]+)\.amazonaws\.", queue_url)
        config = Config(connect_timeout=5, read_timeout=POLL_SECONDS + 10)
        self._url = queue_url
        with _as_store_error():
            self._sqs = boto3.Session().client("sqs", region[1] if region else None, config=config)

    def burst(self) -> list[SqsMessage]:
        """Wait for a message, and go on collecting until there is a pause."""
        messages, started = self._receive(POLL_SECONDS), time.monotonic()
        while 0 < len(messages) < BURST_MESSAGES and time.monotonic() - started < BURST_SECONDS:
            if not (more := self._receive(QUIET_SECONDS)):
                break
            messages += more
        return messages

    def delete(self, messages: list[SqsMessage]) -> None:
        for page in batched(enumerate(messages), PAGE, strict=False):
            with _as_store_error():
                self._sqs.delete_message_batch(
                    QueueUrl=self._url,
                    Entries=[{"Id": str(n), "ReceiptHandle": x.receipt} for n, x in page],
                )

    def _receive(self, seconds: int) -> list[SqsMessage]:
        with _as_store_error():
            found = self._sqs.receive_message(
                QueueUrl=self._url,
                MaxNumberOfMessages=PAGE,
                WaitTimeSeconds=seconds,
                VisibilityTimeout=HIDDEN_SECONDS,
            )
        messages = []
        for message in found.get("Messages", []):
            if (created := _created(message["Body"])) is None:  # left for the dead-letter queue
                log.warning("SQS message %s is not an S3 event", message["MessageId"])
            else:
                messages.append(SqsMessage(message["ReceiptHandle"], created))
        return messages


def _created(text: str) -> list[S3Path] | None:
    try:
        body = _Body.model_validate_json(text)
    except ValidationError:
        return None
    if body.records is None:
        return [] if body.event == "s3:TestEvent" else None
    return [S3Path(x.bucket, unquote_plus(x.key)) for x in body.records if "Created" in x.name]


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise StoreError(f"SQS: {error}") from error
