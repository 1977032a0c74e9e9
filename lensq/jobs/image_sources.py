"""Where a job's images may come from, and their bytes."""

import base64
import binascii
import time
from collections.abc import Callable
from typing import TypeVar
from urllib.parse import unquote_to_bytes

from lensq.infra.s3 import S3Path, S3RefusalError
from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.infra.store import StoreError
from lensq.jobs.errors import JobError
from lensq.jobs.request import ChatRequest

MAX_IMAGE_BYTES = 128 * 2**20  # all of a job's images together
RETRY_SECONDS = (2, 8, 20)  # on top of the quick retries of boto3
_URL_SAFE = bytes.maketrans(b"-_", b"+/")

T = TypeVar("T")


class ImageSources:
    """One tenant's reach."""

    def __init__(self, settings: Settings, tenant: str) -> None:
        known = (settings.tenants or {}).get(tenant)
        self._anywhere = settings.tenants is None and tenant == LOCAL_TENANT
        self._granted = [_parts(prefix) for prefix in known.s3_prefixes] if known else []
        self._store = _parts(settings.store) if settings.store and is_s3(settings.store) else None

    def check(self, request: ChatRequest) -> None:
        """Raise `JobError` for a URL that is malformed or out of reach. Fetches nothing."""
        _each_image(request, lambda url: self._allowed(url) if is_s3(url) else _decode(url))

    def fetch(self, request: ChatRequest) -> list[bytes]:
        """Raises `JobError`."""
        room = MAX_IMAGE_BYTES

        def fetch(url: str) -> bytes:
            nonlocal room
            data = read_s3(self._allowed(url), room + 1) if is_s3(url) else _decode(url)
            room -= len(within_limit(data, room))
            return data

        return _each_image(request, fetch)

    def _allowed(self, url: str) -> S3Path:
        path, parts = S3Path.parse(url), _parts(url)
        if not path.bucket or len(parts) < 2:
            raise JobError("invalid_image_url", "an S3 URL needs a bucket and a key")
        # Some servers resolve dots and doubled slashes, so the URL must pass on either reading.
        literal = [path.bucket, *path.key.split("/")]
        granted = self._anywhere or any(literal[: len(x)] == x for x in self._granted)
        ours = self._store is not None and parts[: len(self._store)] == self._store
        if not granted or ours or ":" in path.bucket or {".", ".."} & set(parts):
            raise JobError("image_forbidden", f"{path} is outside this tenant's S3 prefixes")
        return path


def is_s3(url: str) -> bool:
    return url[:5].lower() == "s3://"


def read_s3(path: S3Path, most: int) -> bytes:
    """An outage or bad credentials end in an error that the caller sees, not in endless tries."""
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return path.read(most)
        except S3RefusalError as refusal:
            raise JobError("image_unavailable", f"S3 refused {path}: {refusal.code}") from refusal
        except StoreError as error:
            if not pauses:
                raise JobError("image_unavailable", f"S3 failed on {path}: {error}") from error
            time.sleep(pauses.pop(0))


def within_limit(data: bytes, room: int = MAX_IMAGE_BYTES) -> bytes:
    if len(data) > room:
        limit = MAX_IMAGE_BYTES // 2**20
        raise JobError("image_too_large", f"a job's images may total {limit} MiB at most")
    return data


def _each_image(request: ChatRequest, action: Callable[[str], T]) -> list[T]:
    results = []
    for place, image in request.images().items():
        try:
            results.append(action(image.url))
        except JobError as error:
            raise error.at(place) from error
    return results


def _parts(url: str) -> list[str]:
    return [part for part in url[len("s3://") :].split("/") if part]


def _decode(url: str) -> bytes:
    """A data URL in any of its spellings. Its media type is not trusted, so it is not read."""
    kind, comma, payload = url.partition(",")
    kind = kind.strip().lower()
    if not (kind.startswith("data:") and comma):
        raise JobError(
            "invalid_image_url",
            "an image URL must be data:image/...;base64,<data> or s3://<bucket>/<key>",
        )
    data = unquote_to_bytes(payload)
    if kind.rpartition(";")[2].strip() != "base64":
        return data
    data = data.translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise JobError("invalid_image_url", "the data URL is not valid base64") from error
