"""The five faults that lensq was started for, written once for every interface.

A subclass gives the fixtures `server` and `cramped`. Each has `model`, `alone` and `together`.
`cramped` serves the tiny model with `CRAMPED_BLOCKS` blocks and `CRAMPED_STEP` tokens a step.
"""

import pytest
from PIL import Image

from tests.samples import TOLERANCE, Picture, ask, assert_same, distance, peer, reference

CRAMPED_BLOCKS, CRAMPED_STEP = 14, 13
PADDING = 24


class FoundingFaults:
    @pytest.fixture
    def picture(self, server, tiny):
        """Tiles are cheap only on the tiny model."""
        detail = "auto" if server.model == tiny else "low"
        return lambda width, height, seed=0: Picture(width, height, seed, detail)

    def test_each_image_of_a_history_is_seen_where_it_stands(self, server, picture):
        def history(first, second, third):
            return (
                ("user", "Compare", first, "with", second),
                ("assistant", "They differ."),
                ("user", third, "And this one?"),
            )

        pictures = picture(300, 200), picture(120, 330), picture(200, 200)
        conversations = [history(*pictures)[:1], history(*pictures), history(*reversed(pictures))]
        answers = [server.alone(conversation) for conversation in conversations]
        for answer, conversation in zip(answers, conversations, strict=True):
            assert_same(answer, reference(server.model, conversation))
        assert distance(answers[1], answers[2]) > 20 * TOLERANCE

    def test_a_repeat_comes_from_the_cache_and_another_image_does_not(self, server, picture):
        text = "Describe this image in detail, from left to right and from top to bottom."
        same, other = (ask(picture(320, 240, seed), text) for seed in (1, 2))
        first, again, changed = server.alone(same), server.alone(same), server.alone(other)
        for answer, conversation in [(first, same), (again, same), (changed, other)]:
            assert_same(answer, reference(server.model, conversation))
        placeholder = peer(server.model).processor.image_token_id
        image = [n for n, token in enumerate(first.prompt_token_ids) if token == placeholder]
        assert again.cached_tokens > image[-1]
        assert changed.cached_tokens <= image[0]
        assert distance(first, changed) > 20 * TOLERANCE

    def test_ten_shapes_at_once_each_get_their_own_answer(self, server, picture):
        shapes = [(640, 480), (480, 640), (500, 500), (1, 1), (499, 1), (3, 600), (257, 27)]
        shapes += [(1333, 1000), (1000, 1332), (97, 96)]
        conversations = [ask(picture(*shape), "What is this?") for shape in shapes]
        for answer, conversation in zip(server.together(conversations), conversations, strict=True):
            assert_same(answer, reference(server.model, conversation))

    def test_the_prompt_is_the_reference_processors_wherever_the_text_stands(self, server, picture):
        image = picture(200, 100)
        for conversation in [
            ask("Before the image\n", image),
            ask(image, "\nafter it "),
            (("system", "Be brief."), ("user", image, " between ", image, "", "and\n\n", "after")),
        ]:
            assert_same(server.alone(conversation), reference(server.model, conversation))

    def test_cache_hits_chunks_and_preemptions_at_each_offset_change_nothing(self, cramped):
        hit_offsets = set()
        for offset in range(1, 17):
            # Each further character moves the images by one token against blocks and steps.
            first, second = (ask("#" * offset, HalfBlank(seed), "?") for seed in (0, 1))
            # Each of these ends just short of its seventh block, so one must give way.
            small = Picture(50, 50, offset, "low")
            rivals = [ask(mark * offset, small, small, mark * (PADDING - offset)) for mark in "%&"]
            assert len(reference(cramped.model, rivals[0]).prompt_token_ids) == 110
            for batch in ([first], [second], rivals):
                for answer, conversation in zip(cramped.together(batch), batch, strict=True):
                    assert_same(answer, reference(cramped.model, conversation))
                    if conversation is second:
                        assert answer.cached_tokens > 64
                        hit_offsets.add(answer.cached_tokens - offset)
        assert len(hit_offsets) == 16


class HalfBlank(Picture):
    """Three tiles in a row. Only the last differs with the seed, so the first ones are shared."""

    def __init__(self, seed):
        super().__init__(288, 96, seed)

    def image(self):
        image = Image.new("RGB", (288, 96), "teal")
        image.paste(Picture(96, 96, self.seed).image(), (192, 0))
        return image
