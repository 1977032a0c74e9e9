"""An HTTP server on loopback that records what it gets, and answers as a test tells it."""

import base64
import ssl
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()  # for a receiver of webhooks


@dataclass(frozen=True)
class Received:
    method: str
    path: str  # with its query
    headers: Message
    body: bytes


@dataclass(frozen=True)
class Reply:
    status: int = 200
    body: bytes = b""
    headers: dict = field(default_factory=dict)

    def __bytes__(self):
        headers = {"Content-Length": len(self.body), **self.headers}
        lines = [f"HTTP/1.1 {self.status} Mock", *(f"{k}: {v}" for k, v in headers.items())]
        return "\r\n".join([*lines, "", ""]).encode() + self.body


def redirect(url):
    return Reply(302, headers={"Location": url})


class MockServer(ThreadingHTTPServer):
    """Use it in a `with`. `routes` maps a path without its query to a `Reply`, or to a function
    from a `Received` to a `Reply` or to raw pieces of bytes. Any other path is a 404.
    With `certificate`, a PEM file that also holds the key, it speaks TLS."""

    request_queue_size = 256

    def __init__(self, routes=None, certificate=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.routes, self.received = routes or {}, []
        self.host = f"127.0.0.1:{self.server_port}"  # as in LENSQ_TRUSTED_HOSTS
        self.url = f"{'https' if certificate else 'http'}://{self.host}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def handle(self):
        with suppress(OSError):  # clients hang up on purpose
            super().handle()

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        received = Received(self.command, self.path, self.headers, body)
        self.server.received.append(received)
        route = self.server.routes.get(self.path.partition("?")[0], Reply(404))
        reply = route(received) if callable(route) else route
        for piece in [bytes(reply)] if isinstance(reply, Reply) else reply:
            self.wfile.write(piece)

    do_POST = do_GET
