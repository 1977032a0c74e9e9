import pytest

from benchmarks.random_models.sizes import TINY
from tests.support.engine_driver import Driver, seen
from tests.support.founding_faults import (
    STEP_TOKENS,
    FoundingFaults,
    blocks_for,
    image_positions,
    padded,
)
from tests.support.samples import TOKENS, Picture, ask, assert_same, reference

pytestmark = pytest.mark.slow

CONVERSATION = ask("Look:", Picture(250, 150), "What is it?")


class TestThroughTheEngine(FoundingFaults):
    @pytest.fixture(scope="class", params=TINY)
    @classmethod
    def server(cls, request, models):
        model = models(request.param)
        return Driver(model, blocks=blocks_for(model), step_tokens=STEP_TOKENS)

    def test_two_that_fill_the_pool_do_force_a_preemption(self, server, checked):
        before, length = server.scheduler.preemptions, blocks_for(server.model) * 8 - 4
        checked(*(padded(server.model, [], length, lead) for lead in "ab"))
        assert server.scheduler.preemptions > before


def near_image_edges(model):
    """Every offset within 20 tokens of the start or the end of the image, or after it."""
    token_ids = reference(model, CONVERSATION).prompt_token_ids
    image = image_positions(model, token_ids)
    return [
        n for n in range(1, len(token_ids) + TOKENS - 1) if not image[0] + 20 < n < image[-1] - 20
    ]


@pytest.mark.parametrize("name", TINY)
@pytest.mark.parametrize("keep_blocks", [True, False])
def test_a_preemption_at_each_offset_changes_nothing(models, name, keep_blocks):
    driver = Driver(model := models(name))
    # Starting over from nothing takes long, so that is tried at every seventh offset.
    offsets = near_image_edges(model)[:: 1 if keep_blocks else 7]
    request_id = driver.add(CONVERSATION)
    [sequence] = driver.scheduler._waiting
    for offset in offsets:
        while sequence.computed < offset:
            done = sequence.computed or (offset - 1) // 16 * 16 * keep_blocks
            driver.scheduler._step_tokens = offset - done
            driver.engine.step()
        driver.scheduler.preempt_youngest()
        if not keep_blocks:
            driver.scheduler.cache.pool.forget()
    driver.scheduler._step_tokens = 512
    assert_same(seen(driver.finish()[request_id]), reference(model, CONVERSATION))
    assert driver.scheduler.preemptions == len(offsets)


@pytest.mark.parametrize("name", TINY)
def test_a_chunk_ending_at_each_offset_changes_nothing(models, name):
    driver = Driver(model := models(name))
    for offset in near_image_edges(model):
        driver.scheduler.cache.pool.forget()
        request_id = driver.add(CONVERSATION)
        driver.scheduler._step_tokens = offset
        driver.engine.step()
        driver.scheduler._step_tokens = 512
        assert_same(seen(driver.finish()[request_id]), reference(model, CONVERSATION))
