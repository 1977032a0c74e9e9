"""Messages between a process and its child, and shared memory for their large payloads.

The child's standard output is a Unix socket that carries frames both ways. A frame is one encoded
message and the descriptors of any shared memory in it. Messages are pickles, except for the replies
of an untrusted child: see `sandbox.py`.
"""

import asyncio
import ctypes
import fcntl
import io
import mmap
import os
import pickle
import signal
import socket
import struct
from collections import deque
from collections.abc import Buffer, Iterable, Mapping
from contextlib import suppress
from typing import Any

from lensq.infra.logs import start_logging
from lensq.infra.processes import Tethered

MAX_SHARED = 128  # in one message; Linux passes at most 253 descriptors at a time
_HEADER = struct.Struct("QH")  # a frame's bytes and descriptors
_READ_BYTES = 2**16  # malloc would map and unmap a larger buffer for every read
# Portable builds of Python, such as conda's, lack `os.memfd_create` and these constants of Linux.
_LIBC = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_SEALS = 2 | 4 | 8  # against shrinking, growing and writing


class ChildLostError(Exception):
    """The child died or misbehaved. The message continues a sentence that names the child."""

    exit_code: int | None = None


class ChildSilentError(ChildLostError):
    """The child missed a deadline."""


class SharedMemory:
    """Immutable bytes in a sealed memfd, which takes no room in /dev/shm.

    The kernel frees them when the last process drops its object or its mapping, or is killed.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @classmethod
    def of(cls, pieces: Iterable[Buffer]) -> SharedMemory:
        if (descriptor := _LIBC.memfd_create(b"lensq", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)) < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        memory = cls(descriptor)
        with open(memory.descriptor, "wb", closefd=False) as file:
            file.writelines(pieces)
        fcntl.fcntl(memory.descriptor, _F_ADD_SEALS, _SEALS)
        return memory

    def is_sealed(self) -> bool:
        """Whether no process can change it any more. Raises `OSError` for some other files."""
        return fcntl.fcntl(self.descriptor, _F_GET_SEALS) & _SEALS == _SEALS

    def map(self) -> mmap.mmap:
        """A copy-on-write view, which holds no descriptor open."""
        return mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY, trackfd=False)

    def __len__(self) -> int:
        return os.fstat(self.descriptor).st_size

    def __del__(self) -> None:
        os.close(self.descriptor)


Frame = tuple[bytes, list[SharedMemory]]


class Channel:
    """Frames on a socket. After a `BlockingIOError`, the next call resumes where that one ended."""

    def __init__(self, connection: socket.socket, max_bytes: int | None = None) -> None:
        self._socket, self._max_bytes = connection, max_bytes
        self._unsent = deque[tuple[memoryview, list[SharedMemory]]]()
        self._unread, self._unread_shared = bytearray(), list[SharedMemory]()

    def queue(self, data: bytes, shared: list[SharedMemory]) -> None:
        self._unsent.append((memoryview(_HEADER.pack(len(data), len(shared)) + data), shared))

    def flush(self) -> None:
        while self._unsent:
            data, shared = self._unsent[0]
            sent = socket.send_fds(self._socket, [data], [x.descriptor for x in shared])
            self._unsent.popleft()
            if sent < len(data):
                self._unsent.appendleft((data[sent:], []))

    def receive(self) -> Frame:
        """Raises `EOFError` if the other end has closed, and `ValueError` past a limit."""
        while not (frame := self._take_frame()):
            data, descriptors, _, _ = socket.recv_fds(self._socket, _READ_BYTES, MAX_SHARED)
            self._unread += data
            self._unread_shared += map(SharedMemory, descriptors)
            if not data:
                raise EOFError
            if len(self._unread_shared) > 2 * MAX_SHARED:
                raise ValueError("too many descriptors")
        return frame

    def _take_frame(self) -> Frame | None:
        if len(self._unread) < _HEADER.size:
            return None
        size, count = _HEADER.unpack_from(self._unread)
        if self._max_bytes and size > self._max_bytes:
            raise ValueError("the frame is too large")
        if len(self._unread) < (end := _HEADER.size + size):
            return None
        frame = bytes(memoryview(self._unread)[_HEADER.size : end]), self._unread_shared[:count]
        del self._unread[:end], self._unread_shared[:count]
        return frame


class Child:
    """A tethered process, as its parent's event loop sees it."""

    max_reply_bytes: int | None = None

    def __init__(self, command: list[str], env: Mapping[str, str]) -> None:
        """`env` is the child's whole environment."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            self.process = Tethered(command, theirs.fileno(), env, inherit_env=False)
        self._socket.setblocking(False)
        self._channel = Channel(self._socket, self.max_reply_bytes)
        self._writing_loop: asyncio.AbstractEventLoop | None = None

    def send(self, message: object) -> None:
        """Never blocks. If the message cannot be delivered, the next `receive` fails."""
        pickler = _Pickler(data := io.BytesIO())
        pickler.dump(message)
        self._channel.queue(data.getvalue(), pickler.shared)
        self._flush()

    async def receive(self, seconds: float | None) -> Any:
        """Raises `ChildLostError`. Only after `ChildSilentError` may it be called again."""
        try:
            async with asyncio.timeout(seconds):
                while True:
                    with suppress(BlockingIOError):
                        return self._decode(*self._channel.receive())
                    await self._readable()
        except TimeoutError:
            raise ChildSilentError(f"did not answer in {seconds:g} seconds") from None
        except EOFError, OSError:
            raise ChildLostError("crashed or ran out of memory") from None
        except ValueError:
            raise ChildLostError("sent a malformed reply") from None

    def stop(self) -> int:
        """Kill the process, and return its exit code."""
        self._stop_writing()
        self._socket.close()
        return self.process.stop()

    def _decode(self, data: bytes, shared: list[SharedMemory]) -> Any:
        return pickle.loads(data)

    def _flush(self) -> None:
        self._stop_writing()
        try:
            self._channel.flush()
        except BlockingIOError:
            self._writing_loop = asyncio.get_running_loop()
            self._writing_loop.add_writer(self._socket.fileno(), self._flush)
        except OSError:
            self._socket.shutdown(socket.SHUT_RDWR)

    def _stop_writing(self) -> None:
        if self._writing_loop:
            self._writing_loop.remove_writer(self._socket.fileno())
            self._writing_loop = None

    async def _readable(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self._socket.fileno(), readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self._socket.fileno())


class Parent:
    """The child's end. One thread may receive while another sends.

    The process exits when it finds that its parent has gone.
    """

    def __init__(self) -> None:
        self._channel = Channel(socket.socket(fileno=os.dup(1)))
        os.dup2(2, 1)  # whatever a library prints must not land on the socket
        start_logging(os.environ.get("LENSQ_LOG_FORMAT", "text"))
        # An init system may signal every process, but the parent needs us during its grace time.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def send(self, message: Any) -> None:
        self._channel.queue(*self._encode(message))
        try:
            self._channel.flush()
        except OSError:
            os._exit(0)

    def receive(self) -> Any:
        try:
            return _Unpickler(*self._channel.receive()).load()
        except EOFError, OSError:
            os._exit(0)

    def _encode(self, message: Any) -> Frame:
        return pickle.dumps(message), []


class _Pickler(pickle.Pickler):
    """Writes shared memory as its index among the frame's descriptors."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[SharedMemory] = []

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) is not SharedMemory:
            return None
        self.shared.append(obj)
        return len(self.shared) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, shared: list[SharedMemory]) -> None:
        super().__init__(io.BytesIO(data))
        self._shared = shared

    def persistent_load(self, pid: int) -> SharedMemory:
        return self._shared[pid]
