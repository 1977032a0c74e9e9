"""The store as a folder, for one machine."""

import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lensq.infra.store.base import StoreEntry, StoreError

TEMP_FOLDER = "drafts"  # a value is written here before it gets its key; a kill can leave it
SMALL_BYTES = 2**16
TEMP_KEY = re.compile(rf"{TEMP_FOLDER}/lensq-[0-9a-f]{{32}}")


class FolderStore:
    """It makes few, bare system calls: with many threads, each one is a fight for Python's lock."""

    def __init__(self, root: Path) -> None:
        self._root = str(root.expanduser().absolute())
        with _as_store_error():
            Path(self._root).mkdir(mode=0o700, parents=True, exist_ok=True)

    def create(self, key: str, data: bytes) -> bool:
        return self._write(key, data, os.link)

    def put(self, key: str, data: bytes) -> None:
        self._write(key, data, os.replace)

    def get(self, key: str, first: int | None = None) -> bytes | None:
        with _as_store_error(), suppress(FileNotFoundError), _opened(self._path(key)) as file:
            data = os.read(file, first or SMALL_BYTES)
            if first or len(data) < SMALL_BYTES:
                return data
            with open(file, "rb", closefd=False) as rest:
                return data + rest.read()
        self.check()  # a folder that has gone must not pass for a missing key
        return None

    def delete(self, key: str) -> None:
        with _as_store_error(), suppress(FileNotFoundError):
            os.unlink(self._path(key))

    def clear(self, folder: str) -> None:
        while os.path.exists(self._path(folder)):
            with _as_store_error(), suppress(FileNotFoundError):  # another process is at it too
                shutil.rmtree(self._path(folder))

    def list(self, folder: str, after: str = "") -> Iterator[StoreEntry]:
        with _as_store_error():
            try:
                with os.scandir(self._path(folder)) as found:
                    names = sorted(item.name + "/" * item.is_dir() for item in found)
            except FileNotFoundError:
                return
            for key in (f"{folder}/{name}" for name in names):
                if key.endswith("/"):
                    yield from self.list(key[:-1], after)
                elif key > after:
                    with suppress(FileNotFoundError):  # deleted since the scan
                        yield StoreEntry(key, os.stat(self._path(key)).st_mtime)

    def check(self) -> None:
        if not os.access(self._root, os.W_OK):
            raise StoreError(f"cannot write to {self._root}")

    def _path(self, key: str) -> str:
        if {"", ".", ".."} & set(key.split("/")):
            raise ValueError(f"{key!r} is not a store key")
        return f"{self._root}/{key}"

    def _write(self, key: str, data: bytes, place: Callable[[str, str], None]) -> bool:
        """Sync a temporary file, give it its key, and sync the folder. False if it was taken."""
        temp, path = self._path(f"{TEMP_FOLDER}/lensq-{secrets.token_hex(16)}"), self._path(key)

        def write_temp() -> None:
            with _opened(temp, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as file:
                left = memoryview(data)
                while left:
                    left = left[os.write(file, left) :]
                os.fsync(file)

        with _as_store_error():
            try:
                self._making_room(temp, write_temp)
                self._making_room(path, lambda: place(temp, path))
                is_new = True
            except FileExistsError:
                is_new = False
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(temp)
            _sync(os.path.dirname(path))
        return is_new

    def _making_room(self, path: str, write: Callable[[], None]) -> None:
        try:
            write()
        except FileNotFoundError:
            self._make(os.path.dirname(path))
            write()

    def _make(self, folder: str) -> None:
        if folder != self._root and not os.path.isdir(folder):
            self._make(parent := os.path.dirname(folder))
            with suppress(FileExistsError):
                os.mkdir(folder, mode=0o700)
            _sync(parent)


def _sync(path: str) -> None:
    with _opened(path) as file:
        os.fsync(file)


@contextmanager
def _opened(path: str, flags: int = os.O_RDONLY) -> Iterator[int]:
    file = os.open(path, flags, 0o666)
    try:
        yield file
    finally:
        os.close(file)


@contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(str(error)) from error
