import asyncio
import os
import pickle
import sys

import pytest
import uvloop
from pydantic import TypeAdapter

from lensq.infra.ipc import MAX_SHARED, ChildLostError, ChildSilentError, SharedMemory
from lensq.infra.sandbox import Payload, Sandbox, SandboxPool

REPLIES = TypeAdapter(list[Payload])
MEMORY_BYTES = 2**30
# Each task is an expression and an argument for it. The reply is the expression's value.
CHILD = """import ctypes, os, time
from pydantic import TypeAdapter
from lensq.infra.ipc import SharedMemory
from lensq.infra.sandbox import Payload, SandboxParent

def raw(data, shared=()):
    parent._channel.queue(data, [*shared])
    parent._channel.flush()
    time.sleep(600)

parent = SandboxParent(TypeAdapter(list[Payload]))
while True:
    expression, given = parent.receive()
    parent.send(eval(expression))
"""
COMMAND = [sys.executable, "-c", CHILD]


def ask(expression, given=None, seconds=60):
    async def scenario():
        sandbox = Sandbox(COMMAND, REPLIES, MEMORY_BYTES)
        try:
            return await sandbox.ask((expression, given), seconds)
        finally:
            sandbox.stop()

    return uvloop.run(scenario())


def test_it_inherits_no_credentials(monkeypatch):
    for name in ("AWS_SECRET_ACCESS_KEY", "LENSQ_TENANTS", "HF_TOKEN", "HTTPS_PROXY", "UNHEARD_OF"):
        monkeypatch.setenv(name, "a secret")
    monkeypatch.setenv("LENSQ_LOG_FORMAT", "json")
    [environment] = ask("[open('/proc/self/environ', 'rb').read()]")
    assert b"a secret" not in environment
    assert b"LENSQ_LOG_FORMAT=json" in environment


def test_its_memory_is_limited():
    assert ask("[bytes(bytearray(given)[:1])]", MEMORY_BYTES // 64) == [b"\0"]
    with pytest.raises(ChildLostError, match="ran out of memory"):
        ask("[bytes(bytearray(given)[:1])]", MEMORY_BYTES)


def test_it_has_a_deadline():
    with pytest.raises(ChildSilentError, match=r"did not answer in 0\.2 seconds"):
        ask("time.sleep(600)", seconds=0.2)


def test_messages_larger_than_the_sockets_buffer_travel_both_ways():
    data = os.urandom(5 * 2**20)
    assert ask("[given]", data) == [data]


def test_shared_memory_travels_both_ways_and_cannot_be_changed():
    texts = [b"%d" % n for n in range(MAX_SHARED)]
    returned = ask("given", [SharedMemory.of([text]) for text in texts])
    assert [memory.map().read() for memory in returned] == texts
    with pytest.raises(PermissionError):
        os.pwrite(returned[0].descriptor, b"x", 0)


@pytest.mark.parametrize(
    ("expression", "given"),
    [
        ("raw(given)", pickle.dumps([b"a"])),
        ("raw(given)", b'{"of":"another type"}'),
        ("raw(given)", b"[0]"),
        ("raw(given, [SharedMemory(ctypes.CDLL(None).memfd_create(b'unsealed', 2))])", b"[0]"),
        ("raw(given, [SharedMemory(os.pipe()[0])])", b"[0]"),
        ("[bytes(given)]", Sandbox.max_reply_bytes),
    ],
)
def test_a_reply_that_is_not_valid_is_refused(expression, given):
    with pytest.raises(ChildLostError, match="malformed"):
        ask(expression, given)


def test_a_pool_reuses_its_sandbox_until_it_is_lost_even_from_within_an_event_loop():
    async def scenario():
        pool, own_id = SandboxPool(1, COMMAND, REPLIES, MEMORY_BYTES), "[b'%d' % os.getpid()]"
        first = pool.ask((own_id, None), 60)
        assert pool.ask((own_id, None), 60) == first
        with pytest.raises(ChildLostError) as lost:
            pool.ask(("os._exit(7)", None), 60)
        assert lost.value.exit_code == 7
        assert pool.ask((own_id, None), 60) != first

    asyncio.run(scenario())
