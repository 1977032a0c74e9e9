"""Calls to a server. Each is safe to repeat, and is repeated through an outage."""

import secrets
from typing import IO, Any

import httpx2
from pydantic import ValidationError

from lensq.client.errors import LensqError, RefusedError, UnreachableError
from lensq.infra.retry import backoff, retry
from lensq.protocol.errors import ErrorBody

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 15
TIMEOUT = httpx2.Timeout(600, connect=10)
KEY_HINT = "the server wants a valid API key; set LENSQ_API_KEY, or pass the key"


class Connection:
    """Methods raise `RefusedError` or `UnreachableError`."""

    def __init__(self, url: str, api_key: str | None, retry_seconds: float) -> None:
        self.url, key = url.strip().rstrip("/").removesuffix("/v1"), (api_key or "").strip()
        if not self.url.startswith(("http://", "https://")):
            raise RefusedError("invalid_request", f"the URL must start with http(s)://, not {url}")
        if not (key.isascii() and key.isprintable()):
            raise RefusedError("invalid_api_key", "the API key has characters that no key has")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        try:
            self.http = httpx2.Client(base_url=f"{self.url}/v1", headers=headers, timeout=TIMEOUT)
        except httpx2.InvalidURL as error:
            raise RefusedError("invalid_request", f"{url} is not a URL: {error}") from None
        self._retry_seconds, self._has_answered = retry_seconds, False

    def create(self, path: str, body: object = None, idempotency_key: str | None = None) -> Any:
        """However often it has to be sent, one thing is made. Returns its JSON."""
        once = {"Idempotency-Key": idempotency_key or secrets.token_hex(16)}
        return self.call("POST", path, json=body, headers=once).json()

    def delete(self, path: str) -> None:
        """What is gone already counts as deleted: a try whose answer was lost may have done it."""
        try:
            self.call("DELETE", path)
        except RefusedError as error:
            if not error.code.endswith("_not_found"):
                raise

    def call(
        self, method: str, path: str, into: IO[bytes] | None = None, **options: Any
    ) -> httpx2.Response:
        """The body is JSON, or else is written to the file `into`."""
        waited, may_retry, asked = 0.0, False, 0

        def send() -> httpx2.Response:
            nonlocal may_retry, asked
            may_retry, asked = False, 0
            try:
                with self.http.stream(method, path, **options) as answer:
                    self._has_answered = True
                    if answer.status_code < 500 and answer.status_code != 429:
                        return self._received(answer, into)
                    may_retry, asked = True, _retry_after(answer)
                    raise self._error_in(answer, UnreachableError)
            except httpx2.HTTPError as lost:
                # A server that never answered is more likely a wrong address than an outage.
                may_retry = self._has_answered or not isinstance(lost, httpx2.ConnectError)
                cause = f"{self.url} does not answer ({str(lost) or type(lost).__name__})"
                message = f"{cause}; is `lensq up` running there?"
                raise UnreachableError("unreachable", message) from None

        def within_budget(_: UnreachableError, pause: float) -> float | None:
            nonlocal waited
            waited += asked + pause
            return asked + pause if may_retry and waited <= self._retry_seconds else None

        return retry(send, UnreachableError, backoff(FIRST_PAUSE, LONGEST_PAUSE), within_budget)

    def _received(self, answer: httpx2.Response, into: IO[bytes] | None) -> httpx2.Response:
        media = answer.headers.get("content-type", "")
        if not (answer.is_success and media.startswith("application/json")):
            raise self._error_in(answer, RefusedError)
        if into is None:
            answer.read()
        else:
            into.truncate(into.seek(0))
            for piece in answer.iter_bytes():
                into.write(piece)
            into.seek(0)
        return answer

    def _error_in(self, answer: httpx2.Response, kind: type[LensqError]) -> LensqError:
        try:
            error = ErrorBody.model_validate_json(answer.read()).error
        except ValidationError:
            message = f"{self.url} answered {answer.status_code}, and not as lensq does"
            return UnreachableError("unreachable", f"{message}; check the URL")
        return kind(error.code, KEY_HINT if answer.status_code == 401 else error.message)


def _retry_after(answer: httpx2.Response) -> int:
    seconds = answer.headers.get("retry-after", "")
    return int(seconds) if seconds.isdecimal() else 0
