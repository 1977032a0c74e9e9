from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.reply import Reply
from lensq.engine.request import Prompt, Request, Sampling
from lensq.engine.sampler import Choice, choose
from lensq.engine.sequence import Sequence
from lensq.engine.vocabulary import Vocabulary
from tests.engine.driver import GREEDY, Driver
from tests.samples import Picture, ask

CHANCES = torch.tensor([0.05, 0.5, 0.0, 0.15, 0.3])
DRAWS = 2000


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
    assert hot == Choice(1, half, ((1, half), (4, third)))
    assert (silent, bare) == (Choice(1), Choice(1, half))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_overflowed_logits_give_no_choice(bad):
    logits = torch.tensor([[0.0, 1.0, bad], [0.0, 1.0, 0.0]])
    settings = [Sampling(temperature=1, top_p=0.5), Sampling()]
    assert choose(logits, settings, [0.5, 0.5]) == [None, Choice(1)]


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


@pytest.fixture(scope="module")
def speak(real):
    """Feed a reply the tokens of each piece of text in turn, until it ends."""
    vocabulary = Vocabulary(Checkpoint(real))

    def speak(pieces, **settings):
        token_ids = [token for piece in pieces for token in vocabulary.tokenizer.encode(piece).ids]
        sequence = Sequence(Request("", Prompt([1]), Sampling(**settings)))
        reply = Reply(sequence, len(token_ids), vocabulary)
        return next(filter(None, (reply.extend(Choice(token, -1.0)) for token in token_ids)))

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
    assert (answer.text, answer.finish_reason, len(answer.token_ids)) == (text, reason, tokens)


@given(st.text("ab 🦜猫é", min_size=1, max_size=12), st.text("ab🦜猫", min_size=1, max_size=2))
def test_text_ends_at_the_first_stop_and_token_bytes_spell_it(speak, text, stop):
    answer = speak([text], stop=(stop,))
    assert answer.text == text.partition(stop)[0]
    spelled = b"".join(token.token for token in answer.logprobs)
    assert text.encode().startswith(spelled)
    assert stop.encode() not in spelled.removesuffix(answer.logprobs[-1].token)


def test_ignore_eos_runs_past_the_end_token(speak):
    answer = speak(["a", "<end_of_utterance>", "b"], ignore_eos=True)
    assert (answer.text, answer.finish_reason) == ("ab", "length")
