"""Speculative decoding: drafts save steps, and never change an answer."""

import random
from dataclasses import replace

import pytest

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.request import Prompt, Request, Sampling
from lensq.engine.sampling.drafts import Acceptance, Drafter, Histories, History, as_text
from lensq.grammar.masks import Grammars
from tests.support.engine_driver import AS_ON_A_GPU, Driver
from tests.support.samples import Picture, ask

SCHEMA = b'{"type": "array", "items": {"enum": ["cat", "dog", 3]}, "minItems": 7}'
LONG = Sampling(max_tokens=45)
KINDS = [
    {"sampling": LONG},
    {"sampling": replace(LONG, top_logprobs=2), "stream": True},
    {"sampling": replace(LONG, stop=("a", "7", "%"))},
    {"sampling": replace(LONG, temperature=1, top_p=0.8, seed=1, n=2)},
    {"sampling": replace(LONG, repetition_penalty=1.3, frequency_penalty=0.5)},
    {"sampling": replace(LONG, temperature=1, seed=2, presence_penalty=1), "mask": SCHEMA},
    {"sampling": LONG, "mask": SCHEMA},
]


@pytest.fixture
def reckless(monkeypatch):
    monkeypatch.setattr(Acceptance, "chance", lambda *_: 1.0)
    monkeypatch.setattr(History, "drafter", lambda own, x, most: Drafter(x, own, most))


def question(n):
    return ask(Picture(60, 60, n % 3, "low"), "?" * (1 + 3 * n))


def answers(driver, predictions):
    grammars = Grammars(driver.engine.vocabulary)
    ids = [
        driver.add(
            question(n),
            **kind | ({"mask": grammars.mask(SCHEMA)} if "mask" in kind else {}),
            prediction=prediction,
        )
        for n, (kind, prediction) in enumerate(zip(KINDS, predictions, strict=True))
    ]
    outcomes = driver.finish()
    return [outcomes[x] for x in ids]


def watch(driver):
    """The plans that follow."""
    plans, submit = [], driver.engine.runner.submit
    driver.engine.runner.submit = lambda plan: plans.append(plan) or submit(plan)
    return plans


def drafted(plans):
    return sum(len(scheduled.drafts) for plan in plans for scheduled in plan)


@pytest.mark.usefixtures("reckless")
@pytest.mark.parametrize("runtime", [{}, AS_ON_A_GPU], ids=["in turn", "overlapped"])
@pytest.mark.parametrize(("family", "blocks"), [("smolvlm", 200), ("qwen3", 18)])
def test_accepted_and_rejected_drafts_leave_every_kind_of_answer_as_it_was(
    models, family, blocks, runtime
):
    expected = answers(Driver(models(family), drafts=False), [()] * len(KINDS))
    driver, dice = Driver(models(family), blocks, runtime | {"step_cost": 1000}), random.Random(0)
    answers(driver, [()] * len(KINDS))
    for history in driver.engine._histories._recent.values():  # about one token in six goes wrong
        history.text = "".join(x if dice.random() < 0.85 else "\x05" for x in history.text)
    plans, settled, record = watch(driver), [], driver.engine._record
    driver.engine._record = lambda *x: settled.append(x[1].drafted) or record(*x)
    for found, right in zip(
        answers(driver, [(*x.token_ids[9:],) for x in expected]), expected, strict=True
    ):
        for one, other in zip((found, *found.others), (right, *right.others), strict=True):
            assert (one.text, one.token_ids) == (other.text, other.token_ids)
            logprobs = [[x.logprob for x in own.logprobs or ()] for own in (one, other)]
            assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-4)
    assert 40 < sum(settled) < drafted(plans) - 40
    assert bool(driver.scheduler.preemptions) == (blocks < 200)


@pytest.mark.usefixtures("reckless")
@pytest.mark.parametrize("runtime", [{}, AS_ON_A_GPU], ids=["in turn", "overlapped"])
def test_rejected_drafts_never_reach_the_prefix_cache(tiny, runtime):
    sampling = Sampling(max_tokens=70, temperature=1, seed=0, logit_bias=((0, -100),))
    plain, driver = Driver(tiny, drafts=False), Driver(tiny, runtime=runtime)
    first = plain.answer(ask("Hi"), sampling)
    request = Request("a", Prompt(first.prompt_token_ids), sampling)
    history, plans = driver.engine._histories.of(request), watch(driver)
    history.text = "".join(chr(x if n % 7 else 5) for n, x in enumerate(first.token_ids, 1))
    driver.engine.add(request)
    assert driver.finish()["a"].token_ids == first.token_ids
    assert sum(scheduled.drafts.count(5) for plan in plans for scheduled in plan) >= 3
    longer = Prompt(first.prompt_token_ids + first.token_ids[:65])
    for own in (plain, driver):
        own.engine.add(Request("b", longer, Sampling(max_tokens=3, top_logprobs=0)))
    expected, found = plain.finish()["b"], driver.finish()["b"]
    assert found.cached_tokens == expected.cached_tokens == 64
    assert [x.logprob for x in found.logprobs] == pytest.approx(
        [x.logprob for x in expected.logprobs], abs=1e-4
    )


def test_a_tenants_answers_are_drafts_for_that_tenant_alone_and_not_under_ignore_eos(tiny):
    driver, sampling = Driver(tiny), Sampling(max_tokens=60, temperature=2, seed=3)
    plans, steps = watch(driver), {}
    for name, tenant, own in [
        ("first", "a", sampling),
        ("again", "a", sampling),
        ("other", "b", sampling),
        ("fixed", "a", replace(sampling, ignore_eos=True)),
    ]:
        assert len(driver.answer(ask("Hi"), own, tenant).token_ids) == 60
        steps[name], plans[:] = len(plans), []
    assert steps["again"] < 20
    assert steps["other"] == steps["first"] > 55
    assert steps["fixed"] == 60


def test_a_prediction_has_only_tokens_that_the_model_has_and_not_too_many(tiny):
    whole = Vocabulary(Checkpoint(tiny))
    token_ids = whole.predicted_tokens("a~<end_of_utterance>")
    assert token_ids[-1] in whole.end_tokens
    narrow = Vocabulary(Checkpoint(tiny), size=max(token_ids))
    assert {*narrow.predicted_tokens("a~<end_of_utterance>")} == {*token_ids} - {max(token_ids)}
    assert len(whole.predicted_tokens("🦜" * 10_000)) == 16_384


def test_looking_ahead_under_a_schema_stops_at_a_barred_draft_and_moves_nothing(tiny):
    vocabulary = Vocabulary(Checkpoint(tiny))
    mask, plain = (Grammars(vocabulary).mask(SCHEMA) for _ in range(2))
    token_ids, expected = vocabulary.tokens_of('[3,"cat",3,3,3,3,3]'), []
    for token_id in token_ids[:-1]:
        plain.take(token_id)
        expected.append(plain.allowed())
    for n, token_id in enumerate(token_ids):
        assert mask.ahead(token_ids[n:]) == expected[n:]
        assert mask.ahead([token_id, *vocabulary.tokens_of("~"), 3]) == expected[n : n + 1]
        assert mask.take(token_id) == (n == len(expected))


def follow(answer, prediction=(), history=None, least_chance=0.3):
    """How many steps an answer takes, and how many drafts are rejected on the way."""
    drafter = Drafter(as_text(prediction), history or History(), len(answer))
    done = steps = rejected = 0
    while done < len(answer):
        drafts = drafter.propose(0, least_chance)
        right = next((n for n, x in enumerate(drafts) if x != answer[done + n]), len(drafts))
        for token_id in answer[done : done + right + 1]:
            drafter.take(token_id)
        done, steps, rejected = done + right + 1, steps + 1, rejected + len(drafts) - right
    return steps, rejected, drafter.finish()


@pytest.mark.parametrize("words", [30, 300, 30_000])
def test_useless_drafts_cost_under_three_tokens_in_a_hundred(words):
    dice, history = random.Random(0), History()
    texts = [[dice.randrange(words) for _ in range(300)] for _ in range(21)]
    rejected = sum(follow(x, texts[-1], history)[1] for x in texts[:20])
    assert rejected < 0.03 * 20 * 300


def test_a_prediction_is_found_again_after_tokens_that_it_lacks():
    dice = random.Random(0)
    blocks = [[dice.randrange(50) for _ in range(30)] for _ in range(20)]
    answer = [x for block in blocks for x in [*dice.sample(range(1000, 1500), 4), *block]]
    steps, _, (followed, rest) = follow(answer, [x for block in blocks for x in block])
    assert steps < len(answer) / 3
    assert (followed + rest, followed > 560) == (600, True)


def test_nothing_is_drafted_after_a_token_that_guesses_always_fail_after():
    dice = random.Random(0)
    answer = [x for _ in range(60) for x in [*range(1, 13), dice.randrange(100, 1000)]]
    steps, rejected, _ = follow(answer)
    assert steps < len(answer) / 3
    assert rejected < 40


def test_a_fuller_step_drafts_only_what_is_surer():
    answer = [x if x % 9 else -x % 1000 for x in range(1, 500)]
    empty, full = (follow(answer, range(1, 500), least_chance=x) for x in (0.3, 0.95))
    assert empty[0] < full[0]
    assert empty[1] > full[1]


def test_only_the_latest_prompts_keep_a_history():
    histories = Histories()
    first = histories.of(Request("", Prompt([1, 2])))
    assert histories.of(Request("", Prompt([1, 2]))) is first
    for n in range(300):
        histories.of(Request("", Prompt([n])))
    assert histories.of(Request("", Prompt([1, 2]))) is not first
