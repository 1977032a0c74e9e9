import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import RepetitionPenaltyLogitsProcessor

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.sequence import Sequence
from lensq.engine.inputs.vocabulary import Vocabulary
from lensq.engine.outputs.generation import SequenceState, TokenBudget
from lensq.engine.request import Prompt, Request, RequestError, Sampling
from lensq.engine.sampling.logits_processors import LogitsControls, Penalties
from lensq.engine.sampling.sampler import SampledToken, SamplerOutput
from tests.support.engine_driver import GREEDY, Driver
from tests.support.samples import Picture, ask

CHANCES = torch.tensor([0.05, 0.5, 0.0, 0.15, 0.3])
DRAWS = 2000


def choose(*arguments):
    return SamplerOutput(*arguments).read()


def shares(logits, **settings):
    """Evenly spread draws give each token's exact share."""
    draws = [(n + 0.5) / DRAWS for n in range(DRAWS)]
    choices = choose(logits.expand(DRAWS, -1), [Sampling(**settings)] * DRAWS, draws)
    counts = Counter(choice.token_id for choice in choices)
    return [counts[token] / DRAWS for token in range(len(logits))]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"temperature": 1}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1, "top_p": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_p": 0.79}, [0, 0.5, 0, 0, 0.3]),
        ({"temperature": 1, "top_p": 0.81}, [0, 0.5, 0, 0.15, 0.3]),
        ({"temperature": 0.5, "top_p": 0.9}, [0, 0.25, 0, 0, 0.09]),
        ({"temperature": 1, "top_k": 3}, [0, 0.5, 0, 0.15, 0.3]),
        ({"temperature": 1, "top_k": 10**9}, CHANCES),
        ({"temperature": 1, "top_k": 2, "top_p": 0.6}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "min_p": 0.29}, [0, 0.5, 0, 0.15, 0.3]),
        ({"temperature": 1, "min_p": 0.31}, [0, 0.5, 0, 0, 0.3]),
        ({"temperature": 0.5, "min_p": 0.29}, [0, 0.25, 0, 0, 0.09]),
        ({"temperature": 1, "min_p": 1}, [0, 1, 0, 0, 0]),
    ],
)
def test_tokens_are_drawn_with_the_right_chances(settings, weights):
    expected = [float(weight / sum(weights)) for weight in weights]
    assert shares(CHANCES.log(), **settings) == pytest.approx(expected, abs=1 / DRAWS)


def test_a_nucleus_can_hold_most_of_the_vocabulary():
    logits = torch.linspace(0, -1, 1000)
    kept = int((logits.softmax(0).cumsum(0) < 0.9).sum()) + 1
    drawn = shares(logits, temperature=1, top_p=0.9)
    assert [share > 0 for share in drawn] == [True] * kept + [False] * (1000 - kept)


@pytest.mark.parametrize("draw", [0.0, 1 - 2**-53])
def test_the_extreme_draws_never_pick_an_impossible_token(draw):
    logits = torch.tensor([[0.0, 0.5, 0.5, 0.0]]).log()
    assert choose(logits, [Sampling(temperature=1)], [draw])[0].token_id in (1, 2)


def test_logprobs_are_the_models_own_whatever_the_temperature():
    settings = [Sampling(temperature=0.1, top_logprobs=2), Sampling(), Sampling(top_logprobs=0)]
    hot, silent, bare = choose(CHANCES.log().expand(3, -1), settings, [0.5] * 3)
    half, third = pytest.approx(-0.693147), pytest.approx(-1.203973)
    assert hot == SampledToken(1, half, ((1, half), (4, third)))
    assert silent == SampledToken(1)
    assert bare == SampledToken(1, half)


@given(st.integers(0, 2**32))
def test_a_rows_choice_is_the_same_alone_as_among_rows_of_every_other_kind(seed):
    logits = torch.randn(8, 43, generator=torch.Generator().manual_seed(seed))
    hot = Sampling(temperature=1)
    cuts = [{"top_k": 3}, {"top_k": 20, "top_p": 0.7}, {"min_p": 0.4}, {"repetition_penalty": 3}]
    settings = [Sampling(), Sampling(), hot, hot, *(replace(hot, **cut) for cut in cuts)]
    controls = {
        1: LogitsControls(allowed=b"\0\0\x06\0\0\0"),
        2: LogitsControls(allowed=b"\x81\0\0\0\0\x04", shifts={0: 1.0}),
        4: LogitsControls(shifts={5: 2.0}, probes=[3, 1]),
        7: LogitsControls(penalized=range(20)),
    }
    draws = [(seed >> n) % 100 / 100 for n in range(8)]
    together = choose(logits, settings, draws, controls)
    for n, choice in enumerate(together):
        own = {0: controls[n]} if n in controls else {}
        assert [choice] == choose(logits[n : n + 1], [settings[n]], [draws[n]], own)
    assert together[1].token_id == 17 + logits[1, 17:19].argmax()
    assert together[2].token_id in (0, 7, 42)


@given(st.integers(0, 2**32), st.lists(st.integers(0, 7), max_size=10))
def test_penalties_and_bias_follow_their_definitions_and_leave_logprobs_alone(seed, made):
    logits, prompt = torch.randn(1, 8, generator=torch.Generator().manual_seed(seed)), [0, 1]
    amounts = {"frequency_penalty": 0.3, "presence_penalty": -0.4, "repetition_penalty": 1.7}
    sampling = Sampling(top_logprobs=0, logit_bias=((2, 0.9), (3, -0.5)), **amounts)
    penalties = Penalties(sampling, prompt)
    for token in made:
        penalties.count(token)
    expected = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([prompt + made]), logits)[0]
    for token in range(8):
        expected[token] += {2: 0.9, 3: -0.5}.get(token, 0)
        expected[token] -= 0.3 * made.count(token) - 0.4 * (token in made)
    controls = {0: LogitsControls(None, penalties.penalized, penalties.shifts)}
    best = int(expected.argmax())
    own = pytest.approx(float(logits.log_softmax(-1)[0, best]))
    assert choose(logits, [sampling], [0], controls) == [SampledToken(best, own)]


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_overflowed_logits_give_no_choice(bad):
    logits = torch.tensor([[0.0, 1.0, bad], [0.0, 1.0, 0.0]])
    settings = [Sampling(temperature=1, top_p=0.5), Sampling()]
    assert choose(logits, settings, [0.5, 0.5]) == [None, SampledToken(1)]


def test_a_seeded_answer_depends_on_no_neighbour_chunk_or_preemption(tiny):
    conversation = ask(Picture(40, 40, detail="low"), "Go on.")
    seeded = replace(GREEDY, temperature=1, top_p=0.9, seed=5, max_tokens=30)
    roomy, cramped = Driver(tiny), Driver(tiny, blocks=9, step_tokens=7)
    expected = roomy.answer(conversation, seeded).token_ids
    for n in range(3):
        cramped.add(ask(f"Neighbour {n}"), replace(seeded, seed=None, max_tokens=60))
    assert cramped.answer(conversation, seeded).token_ids == expected
    assert cramped.scheduler.preemptions > 0
    others = [roomy.answer(conversation, replace(seeded, seed=x)) for x in (-5, 6, None, None)]
    assert len({tuple(expected), *(tuple(answer.token_ids) for answer in others)}) == 5


def test_seeded_choices_differ_are_reproducible_and_compute_the_prompt_once(tiny):
    conversation = ask(Picture(40, 40, detail="low"), "Go on, at some length.")
    three = replace(GREEDY, temperature=1, seed=5, max_tokens=20, n=3, presence_penalty=1)
    roomy, cramped = Driver(tiny), Driver(tiny, blocks=7, step_tokens=7)

    def tokens(answer):
        return [tuple(x.token_ids) for x in (answer, *answer.others)]

    answer = roomy.answer(conversation, three)
    assert len(set(tokens(answer))) == 3
    shared = (len(answer.prompt_token_ids) - 1) // 16 * 16
    assert [x.cached_tokens for x in (answer, *answer.others)] == [0, shared, shared] != [0] * 3
    assert tokens(cramped.answer(conversation, three)) == tokens(answer)
    assert tokens(roomy.answer(conversation, replace(three, n=1))) == tokens(answer)[:1]
    cancelled = cramped.add(conversation, three)
    cramped.engine.step()
    cramped.engine.cancel(cancelled)
    assert cramped.finish() == {}
    with pytest.raises(RequestError, match="logit_bias names token 99999"):
        roomy.add(conversation, Sampling(logit_bias=((99999, 1),)))


@pytest.fixture(scope="module")
def vocabulary(real):
    return Vocabulary(Checkpoint(real))


def recite(vocabulary, token_ids, **settings):
    """Feed a streamed reply tokens until it ends. Returns its answer, and each step's text."""
    sequence = Sequence(Request("", Prompt([1]), Sampling(**settings), stream=True))
    reply, told = SequenceState(sequence, TokenBudget(len(token_ids)), vocabulary), []
    for token in token_ids:
        answer = reply.extend(SampledToken(token, -1.0))
        told.append(reply.news()[0])
        if answer:
            break
    assert "".join(told) == answer.text
    return answer, told


@pytest.fixture(scope="module")
def speak(vocabulary):
    def speak(pieces, **settings):
        token_ids = [token for piece in pieces for token in vocabulary.tokenizer.encode(piece).ids]
        return recite(vocabulary, token_ids, **settings)[0]

    return speak


@pytest.mark.parametrize(
    ("pieces", "stop", "text", "reason", "tokens"),
    [
        (["a", "DE", "G", "HI", "J", "b"], ("DEGHIJ",), "a", "stop", 5),
        (["a", "DE", "G", "<end_of_utterance>", "b"], ("DEGHIJ",), "aDEG", "stop", 4),
        ([" picture", " of"], ("ct",), " pi", "stop", 1),
        ([" picture"], ("ure", "ic"), " p", "stop", 1),
        (["a", "b"], ("c",), "ab", "length", 2),
    ],
)
def test_stop_strings(speak, pieces, stop, text, reason, tokens):
    answer = speak(pieces, stop=stop)
    assert answer.text == text
    assert answer.finish_reason == reason
    assert len(answer.token_ids) == tokens


@given(st.text("ab 🦜猫é", min_size=1, max_size=12), st.text("ab🦜猫", min_size=1, max_size=2))
def test_text_ends_at_the_first_stop_and_token_bytes_spell_it(speak, text, stop):
    answer = speak([text], stop=(stop,))
    assert answer.text == text.partition(stop)[0]
    spelled = b"".join(token.token for token in answer.logprobs)
    assert text.encode().startswith(spelled)
    assert stop.encode() not in spelled.removesuffix(answer.logprobs[-1].token)


def test_markup_tokens_stay_unless_they_are_to_be_skipped(speak):
    pieces = ["<row_1_col_1>", "a", "<global-img>", "<end_of_utterance>"]
    assert speak(pieces).text == "<row_1_col_1>a<global-img>"
    assert speak(pieces, skip_special_tokens=True).text == "a"
    assert speak(pieces, stop=("<global-img>",)).text == "<row_1_col_1>a"


def test_ignore_eos_runs_past_the_end_token(speak):
    answer = speak(["a", "<end_of_utterance>", "b"], ignore_eos=True)
    assert answer.text == "ab"
    assert answer.finish_reason == "length"


@pytest.mark.parametrize(
    ("pieces", "told"),
    [
        (["a", "DE", "G", "HI", "J", "b"], ["a", "", "", "", ""]),
        (["a", "DE", "G", "DE", "b", "c"], ["a", "", "", "DEG", "DEb", "c"]),
        (["a", "DE", "G", "<end_of_utterance>"], ["a", "", "", "DEG"]),
    ],
)
def test_a_stream_holds_back_only_what_may_become_a_stop_string(vocabulary, pieces, told):
    token_ids = [vocabulary.tokenizer.token_to_id(piece) for piece in pieces]
    assert recite(vocabulary, token_ids, stop=("DEGHIJ",))[1] == told


@pytest.fixture(scope="module", params=["smolvlm", "llava"])
def bytewise(request, models):
    """A byte-level and a sentencepiece vocabulary, which spell all but ASCII byte by byte."""
    return Vocabulary(Checkpoint(models(request.param)))


@given(st.text("a 🦜猫é\ufffd", min_size=1, max_size=30))
def test_each_character_is_streamed_whole_as_soon_as_its_last_byte_comes(bytewise, text):
    token_ids = bytewise.tokens_of(text)
    answer, told = recite(bytewise, token_ids)
    assert answer.text == bytewise.tokenizer.decode(token_ids)
    for count in range(len(token_ids)):
        whole = bytewise.say(token_ids[:count]).decode(errors="ignore")
        assert "".join(told[:count]) in (whole, whole.removeprefix(" "))


def test_an_answer_cut_off_within_a_character_keeps_those_before_it(bytewise):
    assert recite(bytewise, bytewise.tokens_of("猫🦜")[:-1])[0].text == "猫\ufffd"


SENTENCE = " The council met on Tuesday to discuss the new bridge, and the vote was put off again."


@pytest.mark.parametrize(
    ("cycle", "within"),
    [
        (SENTENCE, 300),
        (SENTENCE * 2 + " It rained." + SENTENCE, 550),
        ("会议于星期二举行。", 300),
        (" the", 450),
        ("1", 450),
        (' "apple",', 1000),
        (' {"name": "cat", "n": 1},', 1000),
    ],
)
def test_a_loop_is_stopped_early_unless_that_is_turned_off(speak, cycle, within):
    pieces = ["Here is the page:", *[cycle] * (within + 100)]
    answer = speak(pieces)
    assert answer.finish_reason == "length"
    assert answer.length_reason == "repetition"
    assert len(answer.token_ids) < within
    longer = "".join(pieces)[: len(answer.text) + 200]
    for off in ({"stop_on_repetition": False}, {"ignore_eos": True}):
        free = speak([longer], **off)
        assert free.text == longer
        assert free.length_reason == "max_tokens"


@pytest.mark.parametrize(
    "page",
    [
        ("|" + "   |" * 12 + "\n") * 60,
        "| Not applicable | none given | 0.00 |\n" * 50,
        ("<tr>" + "<td></td>" * 8 + "</tr>\n") * 40,
        "".join(f"Chapter {n} {'. ' * 70}{n * 9}\n" for n in range(20)),
        "Signature " + "_" * 2000,
        json.dumps([0] * 300),
        json.dumps([[0] * 28] * 28),
        json.dumps([{"item": None, "price": None}] * 50),
        json.dumps([False] * 200),
        "- N/A\n" * 100,
        "".join(f"{n}.{SENTENCE}\n" for n in range(60)),
        SENTENCE * 7,
    ],
    ids=lambda page: page[:12],
)
def test_tables_lists_and_leaders_are_no_loop(speak, page):
    answer = speak([page, "<end_of_utterance>"])
    assert answer.text == page
    assert answer.finish_reason == "stop"
