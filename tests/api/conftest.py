import socket
import threading
from contextlib import ExitStack

import httpx2
import pytest

from lensq.api.app import Server
from lensq.infra.settings import Settings
from lensq.service.services import Services

TENANTS = {"acme": {"api_keys": ["acme-key", "acme-key-2"]}, "other": {"api_keys": ["other-key"]}}


@pytest.fixture
def serve(tmp_path, redis_url):
    with ExitStack() as stack:

        def serve(**settings):
            defaults = {"store": str(tmp_path), "redis_url": redis_url, "models": ["a/b@r1", "c"]}
            server = Server(Services.connect(Settings(**defaults | settings)))
            listener = socket.create_server(("127.0.0.1", 0))
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            url, key = f"http://127.0.0.1:{listener.getsockname()[1]}", "Bearer acme-key"
            client = httpx2.Client(base_url=url, headers={"Authorization": key}, timeout=30)
            client.server = server
            return stack.enter_context(client)

        yield serve


@pytest.fixture
def api(serve):
    return serve(tenants=TENANTS)
