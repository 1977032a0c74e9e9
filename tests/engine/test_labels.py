"""Labels' probabilities: against answers with known odds, and against transformers."""

import math
import re
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lensq.engine.outputs.labels import SMOOTHING
from lensq.engine.request import FormatHint, RequestError, Sampling
from lensq.protocol.format_hint import label_hint
from tests.support.engine_driver import Driver
from tests.support.oracles import oracle
from tests.support.samples import Picture, ask, for_engine
from tests.support.scripted import ScriptedDriver

pytestmark = pytest.mark.slow

QUESTION = ask(Picture(60, 40, detail="low"), "What is in the picture?")
# Some share a first token, some begin another, and one is a control token's name.
LABELS = ("image", "image in", "image in detail", "in", "is", "You", "é猫", "<image>", "x")


@pytest.fixture(scope="module")
def scripted(real):
    return ScriptedDriver(real, kernels="reference")


def odds_of(driver, answers, labels, **fields):
    answer = driver.script(answers).answer(ask("Which?"), Sampling(), labels=labels, **fields)
    assert answer.text == max(answer.labels, key=answer.labels.get)
    return [answer.labels[label] * answer.label_coverage for label in labels]


@pytest.mark.parametrize(
    ("answers", "labels", "expected"),
    [
        ({" No, there is no dog.": 0.9, " yes": 0.1}, ("yes", "no"), [0.1, 0.9]),
        ({"NO": 0.2, " no.": 0.3, " Yes!": 0.5}, ("Yes.", "No."), [0.5, 0.5]),
        ({" No\nIt is a cat": 0.6, " Yes (a pug)": 0.4}, ("YES", "NO"), [0.4, 0.6]),
        ({"**Yes**, it is": 0.7, '"no"': 0.3}, ("yes", "no"), [0.7, 0.3]),
        (
            {" catfish": 0.4, " cat food": 0.3, " cat-like": 0.2, " dog": 0.1},
            ("cat", "dog"),
            [0, 0.1],
        ),
        (
            {" Cat.": 0.2, " Catfish.": 0.3, " Cat food.": 0.5},
            ("cat", "catfish", "cat food"),
            [0.2, 0.3, 0.5],
        ),
        ({" A cat.": 0.5, " An owl": 0.3, " A dog": 0.2}, ("cat", "owl"), [0.5, 0.3]),
        ({" cat, dog": 0.6, " cat, I think": 0.4}, ("cat", "cat, dog"), [0.4, 0.6]),
        ({" St. Louis.": 0.7, " St.": 0.3}, ("St", "St. Louis"), [0.3, 0.7]),
        (
            {" 3.5": 0.4, " 3.": 0.1, " 30": 0.2, " 1,000": 0.1, " 1, I see": 0.2},
            ("1", "3"),
            [0.2, 0.1],
        ),
        ({" 3.5": 0.4, " 3.7": 0.5, " 3": 0.1}, ("3", "3.5"), [0.1, 0.4]),
        ({" US": 0.6, " us.": 0.3, " Us": 0.1}, ("US", "us"), [0.6, 0.3]),
        ({" Yes.": 0.6, " Yes": 0.4}, ("Yes", "Yes."), [0.4, 0.6]),
        (
            {" Credit Card": 0.5, " Credit card.": 0.2, " CASH": 0.3},
            ("credit card", "cash"),
            [0.7, 0.3],
        ),
        (
            {" 50%. It is": 0.5, " 50%": 0.1, " Cat (indoor).": 0.4},
            ("50%", "cat (indoor)"),
            [0.6, 0.4],
        ),
        ({"猫。": 0.8, "狗": 0.2}, ("猫", "狗"), [0.8, 0.2]),
    ],
)
def test_an_answer_counts_for_the_label_that_it_means(scripted, answers, labels, expected):
    assert odds_of(scripted, answers, labels) == pytest.approx(expected, abs=1e-5)


def test_in_multiple_choice_a_label_is_meant_by_its_letter_or_its_name(scripted):
    answers = {
        " Answer: B": 0.4,
        "A. cat": 0.1,
        " (C)": 0.05,
        " A dog.": 0.2,
        " Cat": 0.15,
        " D": 0.1,
    }
    odds = odds_of(scripted, answers, ("cat", "dog", "owl"), hint=FormatHint(letters="ABC"))
    assert odds == pytest.approx([0.25, 0.6, 0.05], abs=1e-5)


@pytest.mark.parametrize("labels", [("cat", "chart", "map"), ("cat", "other"), ("A", "B")])
def test_a_small_models_voters_give_the_odds_and_its_prompt_gives_the_coverage(real, labels):
    driver, hint, (_, picture, question) = Driver(real), label_hint(labels), QUESTION[0]

    def answer(ending, told):
        return driver.answer(ask(picture, question + ending), Sampling(), labels=labels, hint=told)

    usual, *voters = (answer(x.after, FormatHint(letters=x.letters)) for x in hint.small)
    together = answer(f"\n{hint.text}", FormatHint(question, hint.text, hint.letters, hint.small))
    odds = [math.prod(own.labels[x] + SMOOTHING / len(labels) for own in voters) for x in labels]
    assert [*together.labels.values()] == pytest.approx([x / sum(odds) for x in odds], abs=0.02)
    assert together.label_coverage == pytest.approx(usual.label_coverage, abs=1e-3)
    assert together.prompt_token_ids == usual.prompt_token_ids


def test_labels_that_the_model_hardly_considers_are_still_weighed_in_every_spelling(scripted):
    answers = {" A waterfall.": 1, " yes": 3e-7, " No.": 2e-7, " no": 2e-7, "NO": 2e-7}
    assert odds_of(scripted, answers, ("yes", "no")) == pytest.approx([3e-7, 6e-7], rel=1e-3)


spellings = st.tuples(
    st.sampled_from([str.lower, str.upper, str.capitalize, str.title]), st.sampled_from(["", "."])
)


@given(
    st.lists(
        st.tuples(spellings, st.sampled_from(["", ", I think"]), st.integers(1, 9)),
        min_size=3,
        max_size=3,
    ),
    spellings,
)
def test_neither_the_models_spelling_nor_the_callers_moves_the_odds(scripted, said, asked):
    names, total = ("red fox", "red", "sea lion"), sum(weight for *_, weight in said)
    answers = {
        f" {case(name)}{more or stop}": weight / total
        for name, ((case, stop), more, weight) in zip(names, said, strict=True)
    }
    labels = tuple(asked[0](name) + asked[1] for name in names)
    assert odds_of(scripted, answers, labels) == pytest.approx([*answers.values()], abs=1e-5)


def test_unlikely_spellings_cost_no_work(scripted):
    odds_of(scripted, {" Yes.": 0.6, " No.": 0.4}, ("yes", "no"))
    assert scripted.rows == 3


@cache
@torch.inference_mode()
def reference_odds(model, labels):
    """Every spelling of each label in full, and then any token that ends the phrase."""
    peer = oracle(model)
    inputs, tokenizer = peer.inputs([for_engine(QUESTION)]), peer.tokenizer
    prompt, anchor = inputs["input_ids"][0].tolist(), tokenizer.encode("~")[-1]
    texts = [tokenizer.decode([anchor, x]).lstrip()[1:] for x in range(len(tokenizer))]
    ends = [n for n, x in enumerate(texts) if re.match(r'[\r\n.,;:!)\]"*]', x)]
    ends += tokenizer.added_tokens_decoder

    def after(anchor, text):
        options = {"add_special_tokens": False, "split_special_tokens": True}
        known = tokenizer.encode(anchor, **options)
        return tokenizer.encode(anchor + text, **options)[len(known) :]

    def odds(tokens):
        ids = torch.tensor([[*prompt, *tokens]])
        steps = peer.model(ids, pixel_values=inputs["pixel_values"]).logits[0].log_softmax(-1)
        path = steps[:-1].gather(-1, ids[0, 1:, None])[len(prompt) - 1 :].sum()
        return float((path + steps[-1, ends].logsumexp(0)).double().exp())

    def cases(x):
        return {x, x.lower(), x.upper(), x.title(), x.capitalize()}

    leads = ("", '"', "**", "A ", "An ", "a ", "an ")
    spelled = [[lead + x for x in cases(label) for lead in leads] for label in labels]
    return [sum(odds(after("\n", x)) + odds(after("~", f" {x}")) for x in own) for own in spelled]


@pytest.mark.parametrize(
    ("name", "room"), [("smolvlm", {}), ("llava", {}), ("smolvlm", {"blocks": 5, "step_tokens": 7})]
)
def test_each_label_has_the_odds_that_transformers_gives_its_spellings(models, name, room):
    answer = Driver(models(name), **room).answer(QUESTION, Sampling(), labels=LABELS)
    expected = reference_odds(models(name), LABELS)
    assert tuple(answer.labels) == LABELS
    assert answer.label_coverage == pytest.approx(sum(expected), rel=1e-3)
    shares = [odds / sum(expected) for odds in expected]
    assert [*answer.labels.values()] == pytest.approx(shares, abs=1e-3)
    assert min(answer.labels.values()) > 0
    assert answer.text == LABELS[expected.index(max(expected))]


def test_labels_compute_the_prompt_once_and_can_be_cancelled_or_refused(tiny):
    driver, computed = Driver(tiny), []
    submit = driver.engine.runner.submit
    driver.engine.runner.submit = lambda plan: computed.extend(plan) or submit(plan)
    answer = driver.answer(QUESTION, Sampling(), labels=LABELS)
    shared = len(answer.prompt_token_ids) // 16 * 16
    assert [scheduled.start for scheduled in computed if scheduled.start < shared] == [0]
    cancelled = driver.add(QUESTION, Sampling(), labels=LABELS)
    driver.engine.step()
    driver.engine.cancel(cancelled)
    assert driver.finish() == {}
    with pytest.raises(RequestError, match="more than max_tokens"):
        driver.add(QUESTION, Sampling(max_tokens=2), labels=LABELS)
    with pytest.raises(RequestError, match=r"the longest label has 210[0-9]"):
        driver.add(QUESTION, Sampling(), labels=("a", "#" * 2100))
