"""The store as a prefix of an S3 bucket."""

import secrets
import time
from collections.abc import Iterator
from itertools import batched

from lensq.infra.s3 import S3Path, S3RefusalError, s3
from lensq.infra.store.base import StoreEntry, StoreError, UnsafeStoreError

CHECKS = "checks"
CONFLICT_TRIES = 5
PAGE = 1000  # the most that S3 deletes in one call


class S3Store:
    def __init__(self, url: str) -> None:
        self._root, self._is_proven = S3Path.parse(url) / "", False

    def create(self, key: str, data: bytes) -> bool:
        self._prove()
        return self._create(key, data)

    def _prove(self) -> None:
        """Some servers take a create-only write for a plain one, and would let results change."""
        if not self._is_proven:
            self._create(key := f"{CHECKS}/{secrets.token_hex(16)}", b"first")
            is_kept = not self._create(key, b"second") and self.get(key) == b"first"
            self.delete(key)
            if not is_kept:
                raise UnsafeStoreError(f"{self._root} ignores If-None-Match, which lensq needs")
            self._is_proven = True

    def _create(self, key: str, data: bytes) -> bool:
        path = self._root / key
        for attempt in range(CONFLICT_TRIES):
            try:
                path.write(data, IfNoneMatch="*")
                return True
            except S3RefusalError as refusal:
                if refusal.code == "PreconditionFailed":
                    return False
                if refusal.code != "ConditionalRequestConflict":
                    raise
                time.sleep(0.02 * 2**attempt)  # another write is under way, and may yet fail
        raise StoreError(f"other writes to {path} kept getting in the way")

    def put(self, key: str, data: bytes) -> None:
        (self._root / key).write(data)

    def get(self, key: str, first: int | None = None) -> bytes | None:
        try:
            return (self._root / key).read(first)
        except S3RefusalError as refusal:
            if refusal.code == "NoSuchKey":
                return None
            raise

    def delete(self, key: str) -> None:
        (self._root / key).delete()

    def clear(self, folder: str) -> None:
        for page in batched((self._root / folder / "").list(), PAGE, strict=False):
            with s3() as client:
                answer = client.delete_objects(
                    Bucket=self._root.bucket,
                    Delete={"Objects": [{"Key": x.path.key} for x in page], "Quiet": True},
                )
            if errors := answer.get("Errors"):
                raise StoreError(f"S3 did not delete {errors[0]['Key']}: {errors[0]['Code']}")

    def list(self, folder: str, after: str = "") -> Iterator[StoreEntry]:
        for entry in (self._root / folder / "").list(after and (self._root / after).key):
            yield StoreEntry(entry.path.key.removeprefix(self._root.key), entry.modified)

    def check(self) -> None:
        self._prove()
        with s3() as client:
            client.list_objects_v2(Bucket=self._root.bucket, Prefix=self._root.key, MaxKeys=1)
