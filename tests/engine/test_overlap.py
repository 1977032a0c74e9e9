"""Steps that are queued before the last one's tokens are read give the same answers."""

import random
from dataclasses import replace

import pytest

from lensq.engine.core.plan import PENDING
from lensq.engine.request import Sampling
from lensq.grammar.masks import Grammars
from tests.support.engine_driver import (
    AS_ON_A_GPU,
    GREEDY,
    PICTURES,
    Driver,
    count_encoded,
    request_for,
    seen,
)
from tests.support.samples import Picture, ask, assert_same, reference

SCHEMA = b'{"type": "array", "items": {"enum": ["cat", "dog", 3]}, "maxItems": 4}'
KINDS = [
    {"sampling": Sampling(max_tokens=1)},
    {"sampling": Sampling(max_tokens=40, top_logprobs=2)},
    {"sampling": Sampling(max_tokens=40, stop=("a", "7", "%")), "stream": True},
    {"sampling": Sampling(max_tokens=20, temperature=1, top_p=0.8, top_k=30, seed=1, n=2)},
    {"sampling": Sampling(max_tokens=30, repetition_penalty=1.3, frequency_penalty=0.5)},
    {"sampling": Sampling(max_tokens=30), "mask": SCHEMA},
    {"sampling": Sampling(), "labels": ("cat", "cat food", "no")},
]


def traffic(driver, seed):
    """Requests of every kind, which arrive while others run. Each one's outcome, in order."""
    dice, ids, outcomes = random.Random(seed), [], {}
    grammars = Grammars(driver.engine.vocabulary)
    for kind in dice.sample(KINDS * 2, 2 * len(KINDS)):
        question = ask(Picture(60, 60, dice.randrange(3), "low"), "?" * dice.randint(1, 30))
        mask = {"mask": grammars.mask(SCHEMA)} if "mask" in kind else {}
        ids.append(driver.add(question, **kind | mask))
        for _ in range(dice.randrange(3)):
            outcomes |= {x.id: x for x in driver.engine.step()}
    outcomes |= driver.finish()
    return [outcomes[x] for x in ids]


@pytest.mark.parametrize(("family", "blocks"), [("smolvlm", 14), ("qwen3", 14), ("smolvlm", 200)])
@pytest.mark.parametrize("seed", range(2))
def test_every_kind_of_request_gets_the_answer_that_it_gets_without(models, family, blocks, seed):
    plain = Driver(models(family), drafts=False)
    driver = Driver(models(family), blocks, AS_ON_A_GPU, step_sequences=6, step_tokens=50)
    for found, expected in zip(traffic(driver, seed), traffic(plain, seed), strict=True):
        assert [(x.text, x.token_ids, x.finish_reason) for x in (found, *found.others)] == [
            (x.text, x.token_ids, x.finish_reason) for x in (expected, *expected.others)
        ]
        assert (found.labels or {}) == pytest.approx(expected.labels or {}, abs=1e-4)
    assert bool(driver.scheduler.preemptions) == (blocks < 200)


def test_a_token_is_fed_to_the_next_step_before_the_host_has_read_it(tiny):
    driver, pending = Driver(tiny, runtime=AS_ON_A_GPU), []
    submit = driver.engine.runner.submit

    def watched(plan):
        pending.append(plan[0].token_ids == [PENDING])
        submit(plan)

    driver.engine.runner.submit = watched
    assert_same(driver.alone(PICTURES[0]), reference(tiny, PICTURES[0]))
    assert pending == [False] + [True] * (GREEDY.max_tokens - 1)


def test_blocks_that_pending_tokens_filled_reach_the_prefix_cache(tiny):
    driver = Driver(tiny, runtime=AS_ON_A_GPU)
    first = request_for(driver, ask("Hi"))
    answer = driver.answer(ask("Hi"), Sampling(max_tokens=70, ignore_eos=True))
    longer = [*first.prompt.token_ids, *answer.token_ids[:60]]
    driver.engine.add(replace(first, prompt=replace(first.prompt, token_ids=longer)))
    again = driver.finish()[first.id]
    assert again.cached_tokens == (len(longer) - 1) // 16 * 16
    assert again.token_ids == answer.token_ids[60 : 60 + GREEDY.max_tokens]


def test_a_failed_step_or_a_cancellation_loses_no_token_of_the_step_before(tiny):
    driver = Driver(tiny, runtime=AS_ON_A_GPU)
    odd = request_for(driver, PICTURES[3])
    count_encoded(driver, fail_on=odd.prompt.spans[0].pixels)
    running, dropped = driver.add(PICTURES[0]), driver.add(PICTURES[1])
    driver.engine.step()
    driver.engine.cancel(dropped)
    driver.engine.add(odd)
    outcomes = driver.finish()
    assert sorted(outcomes) == [running, "odd"]
    assert "poisoned tile" in outcomes["odd"].error.message
    assert_same(seen(outcomes[running]), reference(tiny, PICTURES[0]))
