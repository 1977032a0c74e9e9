"""SmolVLM's published weights against transformers."""

import pytest
import torch

from benchmarks.peer import Peer
from lensq.engine.request import Sampling
from lensq.kernels.cpu.simd import HAS_BFLOAT16
from tests.support.engine_driver import Driver, seen
from tests.support.oracles import oracle
from tests.support.samples import TOKENS, Picture, ask, assert_same, for_engine, reference

pytestmark = pytest.mark.slow

ONE_TILE = ask(Picture(640, 480, detail="low"), "What is in this image?")
TILED = ask("Read this:  12 + 30\n", Picture(900, 200), "and say what it shows.")
HISTORY = (
    ("system", "Answer briefly."),
    ("user", Picture(300, 500, detail="low"), "Which colours?"),
    ("assistant", "Green and pink."),
    ("user", "And here?", Picture(64, 64, detail="low")),
)
TEXT = ask("Name three rivers in Europe.")
ALL = [ONE_TILE, TILED, HISTORY, TEXT]


@pytest.fixture(scope="module")
def driver(real):
    return Driver(real)


def assert_all_match(real, conversations, answers):
    for conversation, answer in zip(conversations, answers, strict=True):
        assert_same(answer, reference(real, conversation))


@pytest.mark.parametrize("conversation", ALL, ids=["one tile", "tiled", "history", "text"])
def test_alone_and_then_from_a_warm_cache(real, driver, conversation):
    cold, warm = driver.alone(conversation), driver.alone(conversation)
    assert_all_match(real, [conversation] * 2, [cold, warm])
    assert warm.cached_tokens == (len(warm.prompt_token_ids) - 1) // 16 * 16


def test_in_a_mixed_batch(real, driver):
    first = driver.add(TEXT, tenant="cold")
    driver.engine.step()  # so that it decodes while the others prefill
    rest = [driver.add(conversation, tenant="cold") for conversation in ALL[:3]]
    outcomes = driver.finish()
    assert_all_match(real, ALL, [seen(outcomes[request_id]) for request_id in [*rest, first]])


def test_chunked_at_awkward_offsets(real):
    assert_all_match(real, ALL, Driver(real, step_tokens=23).together(ALL))


def test_under_forced_preemption(real):
    # Both prompts end just short of a block and fill the pool, so neither can grow.
    padded = ask(
        ONE_TILE[0][1], "What is in this image? Say it in few words, please, and do not go on."
    )
    conversations = [padded, ask(Picture(64, 64, detail="low"), padded[0][2])]
    assert len(reference(real, padded).prompt_token_ids) in range(92, 97)
    driver = Driver(real, blocks=12, encoder_cache_bytes=0)
    assert_all_match(real, conversations, driver.together(conversations))
    assert driver.scheduler.preemptions > 0


def test_an_answer_ends_where_the_model_ends_it(real, driver):
    conversation = ask(ONE_TILE[0][1], "Is this a photograph of a dog? Answer yes or no.")
    inputs = oracle(real).inputs([for_engine(conversation)])
    expected = oracle(real).model.generate(**inputs, max_new_tokens=30)[
        0, inputs.input_ids.shape[1] :
    ]
    answer = driver.answer(conversation, Sampling())
    assert answer.token_ids == expected.tolist()
    assert answer.text == oracle(real).processor.decode(expected, skip_special_tokens=True)
    assert answer.finish_reason == "stop"
    assert (answer.logprobs) is None


@pytest.mark.skipif(not HAS_BFLOAT16, reason="this chip emulates bfloat16, at minutes an image")
def test_bfloat16_is_no_further_from_float32_than_transformers_is(real):
    driver, theirs = Driver(real, dtype="bfloat16"), Peer(real, torch.bfloat16)
    everything = Sampling(max_tokens=1, top_logprobs=49280)
    errors = torch.zeros(2)
    for seed in range(4):
        conversation = ask(Picture(500, 400, seed, "low"), "What is in this image?")
        exact = oracle(real).logprobs(for_engine(conversation), 1)[0]
        top = sorted(
            driver.answer(conversation, everything).logprobs[0].top, key=lambda x: x.token_id
        )
        ours = torch.tensor([token.logprob for token in top])
        both = torch.stack([ours, theirs.logprobs(for_engine(conversation), 1)[0]])
        errors += (both - exact).abs().mean(dim=1)
    assert errors[0] <= errors[1]


def test_granite_docling_matches_and_keeps_its_markup():
    model = "ibm-granite/granite-docling-258M"
    conversation = ask(Picture(640, 480, detail="low"), "Convert this page to docling.")
    driver, expected = Driver(model), reference(model, conversation)
    assert_same(driver.alone(conversation), expected)
    for skips in (False, True):
        sampling = Sampling(max_tokens=TOKENS, skip_special_tokens=skips)
        text = driver.answer(conversation, sampling).text
        assert text == oracle(model).processor.decode(expected.token_ids, skip_special_tokens=skips)
        assert text.startswith("<doctag>") != skips
    oracle.cache_clear()


def test_smolvlm2_matches_too():
    model = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    conversation = ask("In 2026,  12 photos:", Picture(640, 480, detail="low"), "What is this?")
    assert_same(Driver(model).alone(conversation), reference(model, conversation))
    oracle.cache_clear()
