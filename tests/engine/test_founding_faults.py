import pytest

from tests.engine.driver import Driver, seen
from tests.founding_faults import CRAMPED_BLOCKS, CRAMPED_STEP, FoundingFaults
from tests.samples import TOKENS, Picture, ask, assert_same, reference

CONVERSATION = ask("Look:", Picture(200, 40), "What is it?")


class TestThroughTheEngine(FoundingFaults):
    @pytest.fixture(scope="class", params=["tiny", "real"])
    @classmethod
    def server(cls, request):
        return Driver(request.getfixturevalue(request.param))

    @pytest.fixture
    def cramped(self, tiny):
        driver = Driver(tiny, blocks=CRAMPED_BLOCKS, step_tokens=CRAMPED_STEP)
        yield driver
        assert driver.scheduler.preemptions >= 16


@pytest.mark.parametrize("keep_blocks", [True, False])
def test_a_preemption_after_every_single_token_changes_nothing(tiny, keep_blocks):
    driver, expected = Driver(tiny, step_tokens=1), reference(tiny, CONVERSATION)
    length = len(expected.prompt_token_ids) + TOKENS - 1
    # Starting over from nothing takes long, so that is tried at every seventh token.
    offsets = range(1, length, 1 if keep_blocks else 7)
    request_id = driver.add(CONVERSATION)
    for offset in offsets:
        [sequence] = driver.scheduler._running or driver.scheduler._waiting
        while sequence.computed < offset:
            driver.engine.step()
        driver.scheduler.preempt_youngest()
        if not keep_blocks:
            driver.scheduler.pool.forget()
    assert_same(seen(driver.finish()[request_id]), expected)
    assert driver.scheduler.preemptions == len(offsets)


def test_a_chunk_ending_at_every_offset_changes_nothing(tiny):
    driver, expected = Driver(tiny), reference(tiny, CONVERSATION)
    for offset in range(1, len(expected.prompt_token_ids)):
        driver.scheduler._step_tokens = offset
        driver.scheduler.pool.forget()
        assert_same(driver.alone(CONVERSATION), expected)
