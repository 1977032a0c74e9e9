import errno
import json
from dataclasses import fields, replace

import numpy as np
import pytest

from lensq.engine.request import ImageSpan, Prompt, Request, RequestError
from lensq.infra.ipc import SharedMemory
from lensq.workers.packed_prompt import pack_prompt, unpack_prompt
from lensq.workers.protocol import AddRequest

VOCABULARY = 10


def prompt_of(side):
    pixels = np.random.default_rng(0).integers(0, 256, (2, side, side + 1, 3), np.uint8)
    spans = ImageSpan(1, 2, pixels[0], b"\xff\0", 2), ImageSpan(3, 2, pixels[1], b"other")
    positions = np.arange(18, dtype=np.int32).reshape(6, 3) % 6
    return Prompt(
        [*range(6)], spans, positions, "begun", "AB", (Prompt([*range(5)], spans, letters="BA"),)
    )


def plain(value):
    """With lists for arrays, so that `==` compares every field."""
    if isinstance(value, Prompt | ImageSpan):
        return {name: plain(x) for name, x in vars(value).items()}
    if isinstance(value, tuple):
        return [*map(plain, value)]
    return (value.dtype, value.tolist()) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize(("side", "kind"), [(5, bytes), (101, SharedMemory)])
def test_a_prompt_arrives_unchanged(side, kind):
    packed = pack_prompt(prompt := prompt_of(side))
    assert isinstance(packed, kind)
    assert plain(unpack_prompt(packed, VOCABULARY)) == plain(prompt)


def test_a_voter_shares_the_prompts_pixels():
    packed = pack_prompt(prompt_of(101))
    prompt = unpack_prompt(packed, VOCABULARY)
    assert len(packed) < 2.1 * prompt.spans[0].pixels.nbytes
    assert np.shares_memory(prompt.spans[1].pixels, prompt.voters[0].spans[1].pixels)


def test_a_retry_gets_the_same_pixels_whatever_the_first_engine_did_to_them():
    packed = pack_prompt(prompt := prompt_of(101))
    unpack_prompt(packed, VOCABULARY).spans[0].pixels[:] = 0
    assert plain(unpack_prompt(packed, VOCABULARY)) == plain(prompt)


@pytest.mark.parametrize("method", ["of", "map"])
def test_a_passing_shortage_of_memory_does_not_fail_the_request(monkeypatch, method):
    def fail_once(argument):
        if failures:
            raise failures.pop()
        return real(argument)

    real, failures = getattr(SharedMemory, method), [OSError(errno.ENOMEM, "out of memory")]
    monkeypatch.setattr(SharedMemory, method, fail_once)
    prompt = prompt_of(101)
    assert plain(unpack_prompt(pack_prompt(prompt), VOCABULARY)) == plain(prompt)
    assert not failures


@pytest.mark.parametrize(
    ("of_prompt", "of_span"),
    [
        ({"token_ids": []}, {}),
        ({"letters": "A\n"}, {}),
        ({"token_ids": [-1] * 6}, {}),
        ({"token_ids": [VOCABULARY] * 6}, {}),
        ({"positions": 0}, {}),
        ({"positions": 2**20}, {}),
        ({}, {"start": 2}),
        ({}, {"length": 4}),
        ({}, {"pixels": 2**20}),
        ({}, {"shape": [1, 1, 4]}),
        ({}, {"shape": [2**40, 2**40, 3]}),
    ],
)
def test_a_wrong_index_fails_the_request(of_prompt, of_span):
    packed = pack_prompt(replace(prompt_of(5), voters=()))
    start = -8 - int.from_bytes(packed[-8:])
    index = json.loads(packed[start:-8]) | of_prompt
    index["spans"][1] |= of_span
    text = json.dumps(index).encode()
    with pytest.raises(RequestError, match="could not be read"):
        unpack_prompt(packed[:start] + text + len(text).to_bytes(8), VOCABULARY)


@pytest.mark.parametrize("data", [b"", b"short", b"\xff" * 100])
def test_what_is_no_prompt_fails_the_request(data):
    for packed in (data, SharedMemory.of([data])):
        with pytest.raises(RequestError, match="could not be read"):
            unpack_prompt(packed, VOCABULARY)


def test_the_engine_is_sent_every_field_of_a_request():
    assert {x.name for x in fields(AddRequest)} == {x.name for x in fields(Request)} | {"schema"}
