"""The client against a server that fails as it is told to."""

import io
import json
import socket
from types import SimpleNamespace

import pytest

import lensq
from lensq.client import connection
from lensq.infra import retry
from lensq.protocol.errors import ErrorBody, JobError
from tests.support.http_mock import MockServer, Reply

JSON = {"Content-Type": "application/json", "Connection": "close"}
JOB = {"id": "job_1", "status": "queued", "created_at": 0, "model": "a", "metadata": {}}


def accepted(body):
    return Reply(200, json.dumps(body).encode(), JSON)


def refusal(status, code, **headers):
    return Reply(
        status,
        ErrorBody.of(JobError(code, code), status).model_dump_json().encode(),
        JSON | headers,
    )


def in_turn(*replies):
    replies = iter(replies)
    return lambda _: next(replies)


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setattr(retry, "time", SimpleNamespace(sleep=(pauses := []).append))
    return pauses


def test_a_job_is_sent_again_under_one_key_and_as_late_as_the_server_asks(pauses):
    busy, lost = refusal(429, "too_many_open", **{"Retry-After": 7}), []
    broken = Reply(502, b"", {"Connection": "close"})  # the mock closes every connection
    with MockServer({"/v1/jobs": in_turn(lost, busy, broken, accepted(JOB))}) as server:
        assert lensq.Client(server.url).submit(b"image").id == "job_1"
    assert len({(x.headers["Idempotency-Key"], x.body) for x in server.received}) == 1
    assert [seconds >= 7 for seconds in pauses] == [False, True, False]


def test_an_upload_is_sent_whole_each_time():
    with MockServer({"/v1/files": in_turn([], accepted({"id": "file-1"}))}) as server:
        lensq.Client(server.url)._upload(io.BytesIO(b"the rows"), "batch")
    assert [b"\r\nthe rows\r\n" in x.body for x in server.received] == [True, True]


def test_a_download_that_breaks_off_repeats_no_line():
    whole = Reply(200, b"1\n2\n", JSON)
    with MockServer({"/v1/lines": in_turn([bytes(whole)[:-1]], whole)}) as server:
        connection.Connection(server.url, None, 9).call("GET", "/lines", body := io.BytesIO())
    assert body.read() == b"1\n2\n"


@pytest.mark.parametrize(
    ("reply", "kind", "said", "is_repeated"),
    [
        (refusal(429, "too_many_open"), lensq.UnreachableError, "too_many_open", True),
        (refusal(409, "idempotency_conflict"), lensq.RefusedError, "conflict", False),
        (Reply(200, b"<html>"), lensq.UnreachableError, "not as lensq does", False),
    ],
)
def test_tries_end_with_the_servers_own_words(pauses, reply, kind, said, is_repeated):
    with MockServer({"/v1/jobs": reply}) as server, pytest.raises(kind, match=said):
        lensq.Client(server.url, retry_seconds=5).submit(b"image")
    assert bool(pauses) == is_repeated
    assert sum(pauses) <= 5


def test_a_server_that_was_never_there_is_not_waited_for(pauses):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(lensq.UnreachableError, match="is `lensq up` running"):
            lensq.Client(f"http://127.0.0.1:{deaf.getsockname()[1]}").model()
    assert not pauses
