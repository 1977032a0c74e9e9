"""The store, which is the truth about every job: bytes under keys such as `open/acme/job_1`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


class StoreError(Exception):
    """The store did not answer, or refused. A write may or may not have happened."""


class UnsafeStoreError(StoreError):
    """It does not keep this contract, so nothing may be written to it."""


@dataclass(frozen=True)
class StoreEntry:
    key: str
    modified: float  # Unix seconds


class Store(Protocol):
    """A write is durable when it returns, and readers see all of it or none."""

    def create(self, key: str, data: bytes) -> bool:
        """Write unless the key exists. Of writers that race, one wins.

        False can also mean that this very write landed on an earlier try.
        """

    def put(self, key: str, data: bytes) -> None: ...

    def get(self, key: str, first: int | None = None) -> bytes | None:
        """The value, or no more than its `first` bytes. None if there is none."""

    def delete(self, key: str) -> None:
        """A missing key is no error."""

    def clear(self, folder: str) -> None:
        """Delete every key under `folder/`."""

    def list(self, folder: str, after: str = "") -> Iterator[StoreEntry]:
        """The keys under `folder/` that sort after `after`: in order within each folder, and with
        a folder's keys together. Servers differ on whether `a-b/` comes before `a/`."""

    def check(self) -> None:
        """Raise `StoreError` unless the store can be reached."""


class BusyError(StoreError):
    """Like an outage of the store, it passes: the same call should be made again."""
