"""A Redis for one machine, which only its owner can reach and which keeps nothing on disk."""

import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lensq.infra.processes import Tethered
from lensq.infra.redis.client import QueueError

START_SECONDS = 10


@contextmanager
def private_redis() -> Iterator[str]:
    """Yields its URL."""
    program = shutil.which("redis-server") or shutil.which("valkey-server")
    if not program:
        raise QueueError("there is no redis-server on PATH; install Redis or set LENSQ_REDIS_URL")
    with tempfile.TemporaryDirectory(prefix="lensq-") as folder:
        path = Path(folder) / "redis"
        options = ["--port", "0", "--unixsocket", str(path), "--dir", folder, "--save", ""]
        server = Tethered([program, *options], stdout=subprocess.DEVNULL)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _listens(path):
                if server.exit_code() is not None or time.monotonic() > deadline:
                    raise QueueError(f"{program} did not start on {path}")
                time.sleep(0.01)
            yield f"unix://{path}"
        finally:
            server.stop()


def _listens(path: Path) -> bool:
    """The file appears a moment before Redis takes connections."""
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(path)) == 0
