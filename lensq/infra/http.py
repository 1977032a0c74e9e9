"""HTTP to a URL that a caller chose: public addresses only, within a size and a deadline."""

import io
import os
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPException
from urllib.parse import quote, unquote, urljoin

from urllib3 import HTTPResponse
from urllib3.connection import HTTPConnection
from urllib3.exceptions import DecodeError, HTTPError
from urllib3.util import Url, make_headers, parse_url

MAX_REDIRECTS = 5
PORTS = {"http": 80, "https": 443}


class OutboundError(Exception):
    """The message is fit for the caller: of the URL it holds only the host and port."""

    def __init__(self, message: str, passing: bool = False) -> None:
        super().__init__(message)
        self.passing = passing  # whether a later try might work


class ForbiddenError(OutboundError):
    """A scheme or an address that may not be reached."""


class TooLargeError(OutboundError):
    pass


class Outbound:
    """Keeps nothing between calls, so threads may share it. `seconds` bounds a whole call."""

    def __init__(self, trusted_hosts: list[str]) -> None:
        self._trusted = {host.lower() for host in trusted_hosts}

    def check(self, url: str) -> None:
        """Raises for what is wrong on the face of the URL. Uses neither the network nor DNS."""
        self._allowed(url)

    def get(self, url: str, most: int, seconds: float) -> bytes:
        """The body, of at most `most` bytes once decoded. Each redirect is checked like `url`."""
        deadline = time.monotonic() + seconds
        for _ in range(MAX_REDIRECTS + 1):
            target = self._allowed(url)
            with self._exchange("GET", target, None, {}, deadline) as response:
                if 200 <= (status := response.status) < 300:
                    return _read(response, most)
                if not (location := response.get_redirect_location()):
                    passing = status in (408, 429) or status >= 500
                    raise OutboundError(f"{target.netloc} answered with status {status}", passing)
                url = urljoin(target.url, quote(location, "%/:?#[]@!$&'()*+,;=", "latin-1"))
        raise OutboundError(f"the URL redirects more than {MAX_REDIRECTS} times")

    def post(self, url: str, body: bytes, headers: dict[str, str], seconds: float) -> int:
        """The status. No redirect is followed, and the answer's body is not read."""
        deadline = time.monotonic() + seconds
        with self._exchange("POST", self._allowed(url), body, headers, deadline) as response:
            return response.status

    def _allowed(self, url: str) -> Url:
        try:
            target = parse_url(url.strip())
            _host(target).encode("idna")
        except ValueError:  # its message would quote the URL
            raise OutboundError("the URL is malformed") from None
        if target.scheme not in PORTS:
            raise ForbiddenError("the URL must start with https://")
        if not target.host or target.port == 0:
            raise OutboundError("the URL is malformed")
        target = target._replace(port=target.port or PORTS[target.scheme])
        if target.netloc in self._trusted:
            return target
        if target.scheme != "https":
            raise ForbiddenError("the URL must start with https://, unless its host is trusted")
        with suppress(socket.gaierror):  # a name is checked once it is resolved
            local = f".{_host(target)}".rstrip(".").endswith(".localhost")
            _public(target, ["127.0.0.1" if local else _host(target)])
        return target

    @contextmanager
    def _exchange(
        self, method: str, target: Url, body: bytes | None, headers: dict[str, str], deadline: float
    ) -> Iterator[HTTPResponse]:
        credentials = target.auth and unquote(target.auth, "latin-1")
        host = {"Host": str(target.netloc).removesuffix(f":{PORTS[str(target.scheme)]}")}
        headers = host | make_headers(user_agent="lensq", basic_auth=credentials) | headers
        connection = HTTPConnection(_host(target), target.port)
        try:
            with closing(connection), self._connect(target, deadline) as sock:
                with _cut_at(deadline, sock):
                    if target.scheme == "https":
                        connection.sock = _tls().wrap_socket(sock, server_hostname=_host(target))
                    else:
                        connection.sock = sock
                    connection.timeout = _left(deadline)
                    path = target.request_uri
                    connection.request(method, path, body, headers, preload_content=False)
                    with connection.getresponse() as response:
                        _left(deadline)
                        yield response
                _left(deadline)  # a body that was cut may look complete
        except (OSError, HTTPException, HTTPError, ValueError) as error:
            raise _explained(error, target, late=time.monotonic() >= deadline) from None

    def _connect(self, target: Url, deadline: float) -> socket.socket:
        """To an address that was checked: the name is never resolved a second time."""
        addresses = _resolve(target, deadline)
        if target.netloc not in self._trusted:
            addresses = _public(target, addresses)
        *others, last = addresses[:4]
        for address in others:
            with suppress(OSError):
                return socket.create_connection((address, target.port), _left(deadline) / 4)
        return socket.create_connection((last, target.port), _left(deadline))


def _host(target: Url) -> str:
    return (target.host or "").strip("[]")


def _left(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return left


def _resolve(target: Url, deadline: float) -> list[str]:
    """On a thread of its own, because the system's resolver takes no timeout."""
    found: Future[list[str]] = Future()

    def resolve() -> None:
        try:
            answers = socket.getaddrinfo(_host(target), target.port, type=socket.SOCK_STREAM)
            found.set_result([str(answer[4][0]) for answer in answers])
        except OSError as error:
            found.set_exception(error)

    threading.Thread(target=resolve, daemon=True).start()
    return found.result(_left(deadline))


def _public(target: Url, addresses: list[str]) -> list[str]:
    if found := [address for address in addresses if _is_public(address)]:
        return found
    raise ForbiddenError(f"{target.netloc} is a private address, and not in LENSQ_TRUSTED_HOSTS")


def _is_public(address: str) -> bool:
    """`address` is in any numeric spelling, such as 0x7f.1. A name raises `socket.gaierror`."""
    from requests_hardened import ip_filter  # type: ignore[import-untyped]  # slow to import

    numeric = str(socket.getaddrinfo(address, None, flags=socket.AI_NUMERICHOST)[0][4][0])
    try:
        ip, _ = ip_filter.get_ip_address(numeric, 0, allow_loopback=False)
    except ip_filter.InvalidIPAddress, socket.gaierror:  # the latter: this machine has no IPv6
        return False
    return not (ip.is_reserved or getattr(ip, "is_site_local", False))


@contextmanager
def _cut_at(deadline: float, sock: socket.socket) -> Iterator[None]:
    """A socket's timeout is for each read, so alone it lets a server trickle for ever."""

    def cut() -> None:
        with suppress(OSError):
            handle.shutdown(socket.SHUT_RDWR)

    sock.settimeout(_left(deadline))
    with sock.dup() as handle:  # TLS takes `sock` over
        timer = threading.Timer(_left(deadline), cut)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


def _tls() -> ssl.SSLContext:
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    own = os.getenv("REQUESTS_CA_BUNDLE") or os.getenv("SSL_CERT_FILE")
    return _trusting(own or DEFAULT_CA_BUNDLE_PATH)


@cache
def _trusting(bundle: str) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=bundle)


def _read(response: HTTPResponse, most: int) -> bytes:
    body = io.BytesIO()
    if (response.length_remaining or 0) <= most:
        while body.tell() <= most:
            if not body.write(response.read(2**18)):
                return body.getvalue()
    raise TooLargeError(f"the file is larger than {most:,} bytes")


def _explained(error: Exception, target: Url, late: bool) -> OutboundError:
    """In our own words, since a library's may quote the URL or the server."""
    host = target.netloc
    if late or isinstance(error, TimeoutError):
        return OutboundError(f"{host} did not answer in time", passing=True)
    if isinstance(error, socket.gaierror):
        return OutboundError(f"{target.host} was not found in DNS", error.errno == socket.EAI_AGAIN)
    if isinstance(error, ssl.SSLCertVerificationError):
        return OutboundError(f"the certificate of {host} is not valid: {error.verify_message}")
    if isinstance(error, DecodeError | ValueError):
        return OutboundError(f"{host} sent an answer that cannot be decoded")
    cause = getattr(error, "strerror", None) or "the answer broke off, or is not HTTP"
    return OutboundError(f"the connection to {host} failed: {cause}", passing=True)
