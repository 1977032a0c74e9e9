"""The five faults that lensq was started for, written once for every family and interface.

A subclass gives the fixture `server`, which has `model`, `alone` and `together`. It runs in float32
with `STEP_TOKENS` tokens a step and `blocks_for(model)` KV blocks.
"""

from functools import cache
from pathlib import Path

import pytest

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.cache_specs import block_values
from lensq.engine.models.family import family_of
from tests.support.oracles import oracle
from tests.support.samples import (
    TOLERANCE,
    Picture,
    ask,
    assert_same,
    distance,
    for_engine,
    reference,
)

STEP_TOKENS = 13
SHAPES = [(640, 480), (480, 640), (500, 500), (1, 1), (199, 1), (3, 600), (257, 27), (97, 96)]
SHAPES += [(1333, 1000), (1000, 1332)]


def picture(model, width, height, seed=0):
    """Tiles are cheap only on tiny models."""
    return Picture(width, height, seed, "auto" if Path(model).is_dir() else "low")


def history(model, order=1):
    first, second, third = [picture(model, *x) for x in [(300, 200), (120, 330), (200, 200)]][
        ::order
    ]
    return (
        ("user", "Compare", first, "with", second),
        ("assistant", "They differ."),
        ("user", third, "And this one?"),
    )


def prompt(model, conversation):
    return oracle(model).prompt(for_engine(conversation))


def image_positions(model, token_ids):
    return [n for n, token in enumerate(token_ids) if token == oracle(model).image_token_id]


def padded(model, parts, length, lead):
    """A conversation of exactly `length` tokens. Each further digit is one more."""

    def with_digits(count):
        return (("system", lead), ("user", *parts, "7" * count))

    return with_digits(length + 1 - len(prompt(model, with_digits(1))))


@cache
def blocks_for(model):
    """An even number, and just enough for the longest conversation here."""
    longest = [history(model), *(ask(picture(model, *shape), "?") for shape in SHAPES[-2:])]
    return 2 * (max(len(prompt(model, x)) for x in longest) // 32 + 3)


def kv_bytes_for(model):
    return 4 * blocks_for(model) * block_values(family_of(Checkpoint(model)).decoder.cache_specs)


class FoundingFaults:
    @pytest.fixture
    def checked(self, server):
        """Answers conversations together, and checks each against the reference."""

        def checked(*conversations):
            answers = server.together(conversations)
            for answer, conversation in zip(answers, conversations, strict=True):
                assert_same(answer, reference(server.model, conversation))
            return answers

        return checked

    def test_each_image_of_a_history_is_seen_where_it_stands(self, server, checked):
        checked(history(server.model)[:1])
        [forwards], [backwards] = (checked(history(server.model, order)) for order in (1, -1))
        assert distance(forwards, backwards) > 20 * TOLERANCE

    def test_a_repeat_comes_from_the_cache_and_another_image_does_not(self, server, checked):
        text = "Describe this image in detail, from left to right and from top to bottom."
        same, other = (ask(picture(server.model, 320, 240, seed), text) for seed in (1, 2))
        [first], [again], [changed] = checked(same), checked(same), checked(other)
        image = image_positions(server.model, first.prompt_token_ids)
        assert again.cached_tokens > image[-1]
        assert changed.cached_tokens <= image[0]
        assert distance(first, changed) > 20 * TOLERANCE

    def test_ten_shapes_at_once_each_get_their_own_answer(self, server, checked):
        answers = checked(
            *(ask(picture(server.model, *shape), "What is this?") for shape in SHAPES)
        )
        assert len({str(answer.logprobs) for answer in answers}) == len(SHAPES)

    def test_the_prompt_is_the_reference_processors_wherever_the_text_stands(self, server, checked):
        image = picture(server.model, 200, 100)
        before, after, _ = checked(
            ask("Some text!\n", image),
            ask(image, "Some text!\n"),
            (("system", "Be brief."), ("user", image, " between ", image, "", "and\n\n", "after ")),
        )
        images_go_first = Checkpoint(server.model).read("config.json")["model_type"] == "llava"
        assert (before.prompt_token_ids == after.prompt_token_ids) == images_go_first

    def test_cache_hits_chunks_and_preemptions_at_each_offset_change_nothing(self, server, checked):
        model, blocks, hit_offsets = server.model, blocks_for(server.model), []
        offsets = range(1, 17) if Path(model).is_dir() else [5]
        for offset in offsets:
            # Each further digit moves the image by one token against blocks and steps.
            lead, small = ("system", "7" * offset), Picture(196, 196, offset, "low")
            conversation = (lead, ("user", small, "?"))
            image = image_positions(model, checked(conversation)[0].prompt_token_ids)

            # A long text evicts all but the first blocks, so the next hit ends inside the image.
            kept = image[0] // 16 + 1
            server.together([padded(model, [], (blocks - kept) * 16 - 8, lead=f"#{offset}")])
            [again] = checked(conversation)
            assert image[0] < again.cached_tokens <= image[-1]
            hit_offsets.append(again.cached_tokens - image[0])

            # These two fill the pool, so the second gives way while it is in its image.
            checked(*(padded(model, [small], blocks * 8 - 4, lead=mark * offset) for mark in "89"))
        assert len(set(hit_offsets)) == len(offsets)
