"""One contract for both stores, and for two servers of S3."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from botocore.awsrequest import AWSResponse

from lensq.infra import s3 as s3_module
from lensq.infra.s3 import S3Path
from lensq.infra.store.base import StoreError, UnsafeStoreError
from lensq.infra.store.folder import FolderStore
from lensq.infra.store.s3 import S3Store
from tests.support.seaweed import seaweed_client

SEAWEED = pytest.param("seaweed", marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory):
    with seaweed_client(tmp_path_factory.mktemp("seaweed")) as client:
        yield client


@pytest.fixture(params=["folder", "s3 prefix", "s3 bucket", SEAWEED])
def store(request, tmp_path, monkeypatch):
    if request.param == "folder":
        return FolderStore(tmp_path / "store")
    if request.param == "seaweed":
        client = request.getfixturevalue("seaweed")
        monkeypatch.setattr(s3_module, "_client", lambda: client)
        return S3Store(f"s3://contract/{secrets.token_hex(4)}")
    bucket = request.getfixturevalue("bucket")
    return S3Store(f"s3://{bucket}/some/prefix" if "prefix" in request.param else f"s3://{bucket}")


def keys(store, *arguments):
    return [entry.key for entry in store.list(*arguments)]


def test_the_first_create_wins(store):
    assert (store.create("a/b", b"first")) is True
    assert (store.create("a/b", b"second")) is False
    assert store.get("a/b") == b"first"


def test_put_replaces(store):
    for data in (b"first", b"second"):
        store.put("a/b", data)
    assert store.get("a/b") == b"second"


def test_a_deleted_key_is_missing_and_can_be_made_again(store):
    store.put("a/b", b"x")
    for _ in range(2):
        store.delete("a/b")
    assert (store.get("a/b")) is None
    assert (store.get("a/b", first=1)) is None
    assert keys(store, "a") == []
    assert store.create("a/b", b"y")


@pytest.mark.parametrize(
    "data", [b"", b"ab", bytes(range(256)) * 256, bytes(range(256)) * 300], ids=len
)
def test_the_first_bytes_can_be_read_alone(store, data):
    store.put("a/é b+c", data)
    assert store.get("a/é b+c") == data
    assert store.get("a/é b+c", first=3) == data[:3]


def test_a_listing_is_in_key_order_and_stays_in_its_folder(store):
    inside = ["a/x/1", "a/x/10", "a/x/2", "a/xy", "a/y/1"]
    for key in ["ab/1", *reversed(inside), "b/1"]:
        store.put(key, b"")
    assert keys(store, "a") == inside
    assert keys(store, "a/x", "a/x/1") == inside[1:3]
    assert keys(store, "nothing") == []
    assert all(abs(entry.modified - time.time()) < 60 for entry in store.list("a"))


def test_clearing_a_folder_leaves_its_look_alikes(store):
    for key in ("a/b/1", "a/b/c/2", "a/bc/3"):
        store.put(key, b"")
    for _ in range(2):
        store.clear("a/b")
    assert keys(store, "a") == ["a/bc/3"]


def test_a_store_that_is_gone_says_so(tmp_path, s3):
    folder = FolderStore(tmp_path / "store")
    folder.check()
    (tmp_path / "store").rmdir()
    for store in (folder, S3Store("s3://no-such-bucket/x")):
        for call in (store.check, lambda store=store: store.create("a/b", b"")):
            with pytest.raises(StoreError):
                call()
        with pytest.raises(StoreError):
            store.get("a/b")


@pytest.mark.parametrize("store", ["folder", SEAWEED], indirect=True)
def test_one_of_many_racing_writers_wins(store):
    """moto checks and then writes with no lock, so it cannot show this."""
    with ThreadPoolExecutor(8) as threads:
        for key in (f"race/{n}/key" for n in range(6)):
            wins = list(threads.map(store.create, [key] * 8, [bytes([n]) * 9999 for n in range(8)]))
            assert wins.count(True) == 1
            assert store.get(key) == bytes([wins.index(True)]) * 9999
    assert keys(store, "drafts") == []


def test_a_key_cannot_leave_the_folder(tmp_path):
    with pytest.raises(ValueError, match="not a store key"):
        FolderStore(tmp_path / "store").put("a/../../outside", b"")


def test_a_create_that_meets_another_in_flight_is_tried_again(bucket):
    conflicts = [
        {
            "Error": {"Code": "ConditionalRequestConflict"},
            "ResponseMetadata": {"HTTPStatusCode": 409},
        }
    ]

    def interfere(**_):
        return (AWSResponse("", 409, {}, None), conflicts.pop()) if conflicts else None

    with s3_module.s3() as client:
        client.meta.events.register("before-call.s3.PutObject", interfere)
    store = S3Store(f"s3://{bucket}")
    assert (store.create("a/b", b"x")) is True
    assert store.get("a/b") == b"x"
    assert conflicts == []


@pytest.mark.parametrize("store", ["s3 prefix", SEAWEED], indirect=True)
def test_an_object_is_replaced_only_as_it_was_seen(store):
    path = store._root / "a.json"
    assert [path.replace(None, data, {"mark": "a"}) for data in (b"1", b"2")] == [True, False]
    seen = path.head()
    assert [path.replace(seen, data, {}) for data in (b"3", b"4")] == [True, False]
    assert seen.metadata == {"mark": "a"}
    assert path.read() == b"3"
    assert [x.version for x in path.list()] == [path.head().version]


def test_a_server_that_ignores_create_only_writes_is_refused(bucket):
    def forget(params, **_):
        params.pop("IfNoneMatch", None)

    store, event = S3Store(f"s3://{bucket}"), "before-parameter-build.s3.PutObject"
    with s3_module.s3() as client:
        client.meta.events.register(event, forget)
    try:
        for call in (store.check, lambda: store.create("a/b", b"")):
            with pytest.raises(UnsafeStoreError, match="ignores If-None-Match"):
                call()
    finally:
        client.meta.events.unregister(event, forget)
    assert list(S3Path(bucket, "").list()) == []
