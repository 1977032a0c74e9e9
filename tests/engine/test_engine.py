import gc
import weakref
from dataclasses import replace

import pytest
import torch

from lensq.engine import engine
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core import scheduler
from lensq.engine.executor import memory, startup
from lensq.engine.models.family import family_of
from lensq.engine.request import RequestError, Sampling
from lensq.kernels.shared_prefixes import SIZE
from tests.support.engine_driver import GREEDY, PICTURES, Driver, count_encoded, request_for, seen
from tests.support.samples import ask, assert_same, reference

TILE_BYTES = 36 * 96 * 4  # one tile's rows in the tiny model


def test_a_whole_model_matches_on_the_reference_kernels(tiny):
    driver = Driver(tiny, kernels="reference", step_tokens=50)
    conversations = [PICTURES[0], ask("Only text"), ask("Two:", *PICTURES[1][0][1:])]
    for answer, conversation in zip(driver.together(conversations), conversations, strict=True):
        assert_same(answer, reference(tiny, conversation))


def test_the_padded_buffers_that_graphs_replay_give_the_same_answers(tiny):
    replays = []

    def capture(run):
        return lambda: replays.append(run())

    driver = Driver(tiny, step_sequences=7, step_tokens=90, runtime={"capture": capture})
    replays.clear()  # those of the check at start
    # Answers of different lengths, so that the batch shrinks and leaves stale rows behind.
    lengths = [6, 2, 6, 3, 6, 4, 6, 6]
    ids = [
        driver.add(x, replace(GREEDY, max_tokens=n)) for x, n in zip(PICTURES, lengths, strict=True)
    ]
    outcomes = driver.finish()
    for request_id, conversation, length in zip(ids, PICTURES, lengths, strict=True):
        expected = reference(tiny, conversation)
        cut = replace(
            expected, token_ids=expected.token_ids[:length], logprobs=expected.logprobs[:length]
        )
        assert_same(seen(outcomes[request_id]), cut)
    assert len(replays) >= 4
    assert_same(driver.alone(PICTURES[0]), reference(tiny, PICTURES[0]))


@pytest.mark.slow
def test_rows_that_share_an_instruction_are_grouped_in_padded_graphs(tiny, monkeypatch):
    pytest.importorskip("triton")
    for check in ("check_for", "check_graphs"):  # slow in the interpreter
        monkeypatch.setattr(startup, check, lambda *_: None)
    runtime = {} if torch.cuda.is_available() else {"capture": lambda run: run}
    driver = Driver(tiny, 60, runtime, kernels="triton", device="auto", step_sequences=4)
    conversations = [ask("x y z " * 20 + end) for end in ("one", "and two", "three!", "4")]
    for conversation, length in zip(conversations, [2, 3, 3, 3], strict=True):
        driver.add(conversation, replace(GREEDY, max_tokens=length))
    for request_id, answer in driver.finish().items():
        expected, count = reference(tiny, conversations[int(request_id)]), len(answer.token_ids)
        cut = {"token_ids": expected.token_ids[:count], "logprobs": expected.logprobs[:count]}
        assert_same(seen(answer), replace(expected, **cut))
    assert driver.engine.runner.graphs._shared_prefixes[:4, SIZE].tolist() == [3, 3, 3, 0]


def test_padding_rows_write_nothing_to_the_cache(tiny):
    driver = Driver(tiny, step_sequences=4, blocks=40, runtime={"capture": lambda run: run})
    for conversation, length in zip(PICTURES, [9, 9, 9, 3], strict=False):
        driver.add(conversation, replace(GREEDY, max_tokens=length))
    while not driver.engine.step():
        pass
    caches = driver.engine.runner._caches
    driver.engine.runner.graphs._buffers.token_ids.numpy()[3] += 1
    before = torch.stack(caches).nan_to_num()
    driver.engine.step()
    changed = (torch.stack(caches).nan_to_num() != before).any(dim=(0, 1, 3, 5))
    assert changed.sum() == 3


def test_a_request_that_breaks_the_encoder_fails_alone(tiny):
    driver = Driver(tiny)
    odd = request_for(driver, PICTURES[3])
    count_encoded(driver, fail_on=odd.prompt.spans[0].pixels)
    running = driver.add(PICTURES[0])
    driver.engine.step()
    driver.engine.add(odd)
    later = driver.add(PICTURES[1])
    outcomes = driver.finish()
    error = outcomes["odd"].error
    assert error.code == "engine_error"
    assert error.message == "the engine failed on this job: RuntimeError: poisoned tile"
    assert_same(seen(outcomes[running]), reference(tiny, PICTURES[0]))
    assert_same(seen(outcomes[later]), reference(tiny, PICTURES[1]))


@pytest.mark.parametrize("fits", [40, 0])
def test_a_step_that_runs_out_of_memory_is_halved_and_later_grows_back(tiny, fits, monkeypatch):
    def submit(plan):
        sizes.append(sum(scheduled.length for scheduled in plan))
        if sizes[-1] > fits:
            raise torch.OutOfMemoryError
        return real(plan)

    driver, sizes = Driver(tiny), []
    real, driver.engine.runner.submit = driver.engine.runner.submit, submit
    ids = [driver.add(conversation) for conversation in PICTURES[:3]]
    outcomes = driver.finish()
    assert sizes[1] <= sizes[0] // 2
    if not fits:
        assert all("OutOfMemoryError" in outcomes[x].error.message for x in ids)
        return
    for request_id, conversation in zip(ids, PICTURES, strict=False):
        assert_same(seen(outcomes[request_id]), reference(tiny, conversation))
    fits = 10**6
    monkeypatch.setattr(scheduler, "GROW_STEPS", 1)
    driver.alone(PICTURES[3])
    driver.together(PICTURES[4:7])
    assert max(sizes[-8:]) > 100


def test_an_engine_that_can_plan_nothing_says_so_instead_of_spinning(tiny):
    driver = Driver(tiny)
    driver.add(PICTURES[0])
    driver.scheduler.cache.pool.take([], driver.scheduler.cache.pool.size)
    with pytest.raises(RuntimeError, match="can plan none"):
        driver.engine.step()


def test_a_span_that_disagrees_with_its_encoder_rows_fails_alone(tiny):
    driver = Driver(tiny)
    odd = request_for(driver, PICTURES[3])
    short = replace(odd.prompt.spans[0], length=35)
    driver.engine.add(replace(odd, prompt=replace(odd.prompt, spans=(short,))))
    good = driver.add(PICTURES[0])
    outcomes = driver.finish()
    assert "36 rows for 35 positions" in outcomes["odd"].error.message
    assert_same(seen(outcomes[good]), reference(tiny, PICTURES[0]))


def test_what_cannot_finish_on_an_empty_engine_is_refused_at_once(tiny):
    driver = Driver(tiny, blocks=16)
    with pytest.raises(RequestError, match=r"has 4\d\d tokens.*KV cache holds 256"):
        driver.add(ask("#" * 400), Sampling())
    with pytest.raises(
        RequestError, match=r"max_tokens is 2048 but the model's context holds 2048"
    ):
        Driver(tiny).add(ask("Hi"), Sampling(max_tokens=2048))
    answer = driver.answer(ask("#" * 200), Sampling(ignore_eos=True))
    assert len(answer.prompt_token_ids) + len(answer.token_ids) == 256


def test_max_tokens_has_a_finite_default(tiny, monkeypatch):
    monkeypatch.setattr(engine, "DEFAULT_MAX_TOKENS", 50)  # the tiny model's context is shorter
    answer = Driver(tiny).answer(ask("Hi"), Sampling(ignore_eos=True))
    assert len(answer.token_ids) == 50
    assert answer.length_reason == "max_tokens"


def test_a_cancelled_request_gives_nothing_and_disturbs_nobody(tiny):
    driver = Driver(tiny, step_tokens=70)
    decoding, kept, waiting = (driver.add(conversation) for conversation in PICTURES[:3])
    driver.engine.step()
    for request_id in (decoding, waiting, "unknown"):
        driver.engine.cancel(request_id)
    outcomes = driver.finish()
    assert list(outcomes) == [kept]
    assert_same(seen(outcomes[kept]), reference(tiny, PICTURES[1]))


def test_an_image_is_encoded_once_for_each_tenant(tiny):
    driver = Driver(tiny)
    encoded = count_encoded(driver)
    picture = PICTURES[0][0][1]
    driver.together([ask(f"Question {n}", picture) for n in range(3)])
    driver.alone(ask("A later question", picture))
    assert len(encoded) == 1
    assert driver.answer(ask("A later question", picture), tenant="other").cached_tokens == 0
    assert len(encoded) == 2


@pytest.mark.parametrize("limit", [0, 2 * TILE_BYTES])
def test_a_small_encoder_cache_stays_in_bounds_and_stalls_nobody(tiny, limit):
    driver = Driver(tiny, blocks=13, step_tokens=40, encoder_cache_bytes=limit)
    pairs = [ask(PICTURES[n][0][1], PICTURES[n - 1][0][1], "?") for n in range(8)]
    for answer, conversation in zip(driver.together(pairs), pairs, strict=True):
        assert_same(answer, reference(tiny, conversation))
    assert driver.engine.runner.images.size == limit


def test_pixels_are_freed_without_a_garbage_collection(tiny, caplog):
    caplog.set_level("CRITICAL")  # pytest would keep the failure's traceback
    driver = Driver(tiny)
    requests = [request_for(driver, PICTURES[n], name) for n, name in enumerate("abc")]
    count_encoded(driver, fail_on=requests[2].prompt.spans[0].pixels.copy())
    pixels = [weakref.ref(request.prompt.spans[0].pixels) for request in requests]
    gc.disable()
    try:
        while requests:
            driver.engine.add(requests.pop())
        driver.engine.step()
        driver.engine.cancel("b")
        assert sorted(driver.finish()) == ["a", "c"]
        assert [weak() is None for weak in pixels] == [True] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(("free", "blocks"), [(8000, 1000), (400, 128), (100, 50)])
def test_the_pool_is_an_eighth_of_free_memory_or_up_to_half_for_one_context(
    tiny, monkeypatch, free, blocks
):
    block = 2 * 2 * 2 * 16 * 64 * 4
    monkeypatch.setattr(memory, "encoder_bytes", lambda *_: 7 * block)
    monkeypatch.setattr(memory, "_free_host_bytes", lambda: (free + 7 + 10) * block)
    assert Driver(tiny, encoder_cache_bytes=10 * block).scheduler.cache.pool.size == blocks


@pytest.mark.parametrize(("name", "crops"), [("smolvlm", 5), ("qwen3", 1)])
@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_the_rehearsal_that_sizes_a_gpus_pool_runs_a_full_pack(models, name, crops, kernels):
    runtime = {"pack_bytes": 5 * 96 * 96 * 3}
    driver = Driver(models(name), None, runtime, step_tokens=400, step_sequences=4, kernels=kernels)
    runner, packs = driver.engine.runner, []

    def encoder(pack):
        packs.append(len(pack))
        return runner.images._encoder(pack)

    memory.profile_run(
        family_of(Checkpoint(driver.model)), encoder, runner._decoder, driver.engine.runtime
    )
    assert set(packs) == {crops}
