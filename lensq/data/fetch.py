"""Where a job's images may come from, and their bytes."""

import binascii
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Protocol
from urllib.parse import unquote_to_bytes

import pybase64

from lensq.data.grants import Grants, is_s3
from lensq.infra.http import ForbiddenError, Outbound, OutboundError, TooLargeError
from lensq.infra.retry import retry
from lensq.infra.s3 import TOO_LARGE, S3Path, S3RefusalError
from lensq.infra.settings import Settings
from lensq.infra.store.base import StoreError
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import JobError
from lensq.protocol.file import FileObject

MAX_IMAGE_BYTES = 128 * 2**20  # all of a job's images together
RETRY_SECONDS = (2, 8, 20)  # on top of the quick retries of boto3
DOWNLOAD_SECONDS = 60  # for all of a job's https images together, with their retries
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


class UploadedFiles(Protocol):
    def get(self, tenant: str, file_id: str) -> tuple[FileObject, int]: ...

    def parts(self, tenant: str, file_id: str, numbers: range) -> Iterator[bytes]: ...


class ImageFetcher:
    """One tenant's reach."""

    def __init__(self, settings: Settings, tenant: str, files: UploadedFiles | None = None) -> None:
        self._grants, self._outbound = Grants(settings, tenant), Outbound(settings.trusted_hosts)
        self._tenant, self._files = tenant, files

    def check(self, request: ChatRequest) -> None:
        """Raise `JobError` for a URL that is malformed or out of reach. Fetches nothing."""
        _each_image(request, self._check)

    def fetch(self, request: ChatRequest, version: str | None = None) -> list[bytes]:
        """Raises `JobError`. With a `version`, an S3 object must not have changed since."""
        room, deadline = MAX_IMAGE_BYTES, time.monotonic() + DOWNLOAD_SECONDS

        def fetch(url: str) -> bytes:
            nonlocal room
            if is_s3(url):
                data = _read_s3(self._allowed(url), room + 1, version)
            elif _is_http(url):
                data = self._download(url, room, deadline)
            else:
                data = self._uploaded(url, room) if _is_file_id(url) else _decode(url)
            room -= len(_within_limit(data, room))
            return data

        return _each_image(request, fetch)

    def _check(self, url: str) -> None:
        if is_s3(url):
            self._allowed(url)
        elif _is_http(url):
            with _outbound_explained("invalid_image_url"):
                self._outbound.check(url)
        elif _is_file_id(url) and self._files:
            self._files.get(self._tenant, url)
        else:
            _decode(url)

    def _allowed(self, url: str) -> S3Path:
        path = S3Path.parse(url)
        if not (path.bucket and path.key.strip("/")):
            raise JobError("invalid_image_url", "an S3 URL needs a bucket and a key")
        if not self._grants.cover(path):
            raise JobError("image_forbidden", f"{path} is outside this tenant's S3 prefixes")
        return path

    def _uploaded(self, file_id: str, room: int) -> bytes:
        if self._files is None:
            raise JobError("file_not_found", "uploaded files are kept by a server; use --url")
        file, parts = self._files.get(self._tenant, file_id)
        if file.bytes > room:
            raise _too_large()
        return b"".join(self._files.parts(self._tenant, file_id, range(parts)))

    def _download(self, url: str, room: int, deadline: float) -> bytes:
        def get() -> bytes:
            return self._outbound.get(url, room, deadline - time.monotonic())

        def if_in_time(error: OutboundError, pause: float) -> float | None:
            return pause if error.passing and time.monotonic() + pause <= deadline else None

        with _outbound_explained("image_unavailable"):
            return retry(get, OutboundError, RETRY_SECONDS[:2], if_in_time)


def is_at_hand(request: ChatRequest) -> bool:
    """Whether fetching waits for nothing, and takes no time to speak of."""
    urls = [image.url for image in request.images()]
    return sum(map(len, urls)) < 2**18 and all(url.startswith("data:") for url in urls)


def read_file(name: str) -> bytes:
    """A path or an s3:// URL that the user of `lensq run` named, so that no grant is checked."""
    if is_s3(name):
        return _within_limit(_read_s3(S3Path.parse(name), MAX_IMAGE_BYTES + 1))
    try:
        with Path(name).open("rb") as file:
            return _within_limit(file.read(MAX_IMAGE_BYTES + 1))
    except OSError as error:
        raise JobError("image_unavailable", f"the file cannot be read: {error.strerror}") from error


def _read_s3(path: S3Path, most: int, version: str | None = None) -> bytes:
    """An outage or bad credentials end in an error that the caller sees, not in endless tries."""

    def read() -> bytes:
        try:
            return path.read(most, etag=version and version.partition(" ")[0], whole=True)
        except S3RefusalError as refusal:
            if refusal.code == TOO_LARGE:
                raise _too_large() from refusal
            if refusal.code == "PreconditionFailed":
                raise JobError("image_changed", f"{path} changed after it was listed") from refusal
            raise JobError("image_unavailable", f"S3 refused {path}: {refusal.code}") from refusal

    try:
        return retry(read, StoreError, RETRY_SECONDS)
    except StoreError as error:
        raise JobError("image_unavailable", f"S3 failed on {path}: {error}") from error


def _within_limit(data: bytes, room: int = MAX_IMAGE_BYTES) -> bytes:
    if len(data) > room:
        raise _too_large()
    return data


def _too_large() -> JobError:
    limit = MAX_IMAGE_BYTES // 2**20
    return JobError("image_too_large", f"a job's images may total {limit} MiB at most")


@contextmanager
def _outbound_explained(code: str) -> Iterator[None]:
    try:
        yield
    except TooLargeError as error:
        raise _too_large() from error
    except OutboundError as error:
        code = "image_forbidden" if isinstance(error, ForbiddenError) else code
        raise JobError(code, str(error)) from error


def _each_image[T](request: ChatRequest, action: Callable[[str], T]) -> list[T]:
    results = []
    for number, image in enumerate(request.images()):
        try:
            results.append(action(image.url))
        except JobError as error:
            raise error.at(request.place_of(number)) from error
    return results


def _is_http(url: str) -> bool:
    return url[:16].lstrip().lower().startswith(("https://", "http://"))


def _is_file_id(url: str) -> bool:
    return url.startswith("file-")


def _decode(url: str) -> bytes:
    """A data URL in any of its spellings. Its media type is not trusted, so it is not read."""
    kind, comma, payload = url.partition(",")
    kind = kind.strip().lower()
    if not (kind.startswith("data:") and comma):
        raise JobError(
            "invalid_image_url",
            "an image must be data:image/...;base64,<data>, an s3:// or https:// URL, or a file id",
        )
    if kind.rpartition(";")[2].strip() != "base64":
        return unquote_to_bytes(payload)
    with suppress(ValueError):  # the usual spelling is read many times faster than it is tidied
        return pybase64.b64decode(payload, validate=True)
    data = unquote_to_bytes(payload).translate(_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return pybase64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except binascii.Error as error:
        raise JobError("invalid_image_url", "the data URL is not valid base64") from error
