"""A worker with an engine on each of several devices."""

import asyncio
import sys
from collections import Counter
from dataclasses import astuple
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from lensq.cli.main import app
from lensq.workers import admission, child, engine_pool
from lensq.workers.child import WorkerError
from lensq.workers.engine_pool import MOST_AHEAD, EnginePool, devices_of, image_key
from lensq.workers.health import EngineHealth, WorkerHealth
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.pipeline import open_pipeline
from lensq.workers.protocol import EngineStats
from tests.support.samples import Picture, ask, reference
from tests.workers.test_supervision import PictureJob, request_saying

SEATS = 64


def route(images, rows=(0, 0)):
    """The number of the engine that each image's row goes to, when none of them ends."""
    pool = EnginePool(ModelChoice(model=""), [], WorkerHealth())
    pool.engines = [SimpleNamespace(number=n, rows=x, is_working=True) for n, x in enumerate(rows)]
    pool.loaded = Loaded("cpu,cpu", "", "", SEATS)
    for image in images:
        engine = pool.engine_for(image_key([image] if image else []))
        engine.rows += 1
        yield engine.number


def test_rows_go_to_the_least_busy_engine_or_to_the_one_that_has_their_image():
    assert [*route([None] * 4)] == [*route([b"a", b"b", b"c", b"d"])] == [0, 1, 0, 1]
    assert [*route([b"a", b"a", b"b", b"a", b"c", b"b"])] == [0, 0, 1, 0, 1, 1]


def test_one_images_rows_move_on_only_while_another_engine_has_free_seats():
    assert [*route([b"a"] * 3 * MOST_AHEAD)] == [0] * MOST_AHEAD + [1] * 2 * MOST_AHEAD
    assert Counter(route([b"a"] * 40, rows=(SEATS, SEATS))) == {0: 40}


def test_a_crash_leaves_the_other_engine_working_and_sends_new_rows_to_it(monkeypatch):
    command = [sys.executable, str(Path(__file__).with_name("fragile_child.py"))]
    monkeypatch.setattr(child, "command_for", lambda name: [*command, name])

    async def scenario():
        pool = EnginePool(ModelChoice(model=""), ["cpu", "cpu"], WorkerHealth())
        keepers = [asyncio.create_task(engine.keep_running()) for engine in pool.engines]
        await pool.load()
        first, second = pool.engines
        assert pool.engine_for(7) is first
        busy, process = second.answer(request_saying("hang")), second._child.process
        keepers.append(asyncio.create_task(busy))
        dying = asyncio.create_task(first.answer(request_saying("die")))
        while first.is_working:
            await asyncio.sleep(0.005)
        while not dying.done():
            assert first.rows == 0 or pool.engine_for(7) is pool.engine_for(None) is second
            await asyncio.sleep(0.005)
        assert dying.result().code == "engine_error"
        assert second._child.process is process
        assert (second.rows, second.is_working) == (1, True)

    asyncio.run(scenario())


def test_engines_that_differ_in_their_fingerprints_do_not_start():
    async def scenario():
        pool = EnginePool(ModelChoice(model=""), ["cuda:0", "cuda:1"], WorkerHealth())
        for n, engine in enumerate(pool.engines):
            engine.loaded.set_result(Loaded(f"cuda:{n}", "float16", f"fp_{n}", SEATS))
        await pool.load()

    with pytest.raises(WorkerError, match=r"different answers.*fp_1 in float16 on cuda:1"):
        asyncio.run(scenario())


def test_health_and_totals_cover_every_engine():
    health = WorkerHealth(engines=[first := EngineHealth(stuck=True), second := EngineHealth()])
    health.add_stats(first, EngineStats(1, 0, 0, 0.25))
    health.add_stats(second, EngineStats(2, 0, 0, 0.75))
    assert (health.kv_used, health.counts["engine_busy_seconds"]) == (0.5, 3)
    assert health.is_healthy()
    second.stuck = True
    assert not health.is_healthy()


def test_two_gpus_admit_twice_as_much_and_only_cpu_engines_divide_the_memory(monkeypatch):
    monkeypatch.setattr(admission, "usable_cores", lambda: 64)
    one, two = (admission.Bounds.of(Loaded(x, "", "", 256), 2**16) for x in ("a", "a,b"))
    assert astuple(two) == tuple(2 * x for x in astuple(one))
    choice = ModelChoice(model="", kv_cache_bytes=100)
    cpu, gpu = choice.on("cpu", ["cpu", "cpu"]), choice.on("cuda:1", ["cuda:0", "cuda:1"])
    assert (cpu.kv_cache_bytes, cpu.memory_share) == (50, 0.5)
    assert (gpu.kv_cache_bytes, gpu.device) == (100, "cuda:1")


def test_all_is_every_gpu_or_else_the_cpu(monkeypatch):
    def devices(script):
        monkeypatch.setattr(engine_pool, "COUNT_GPUS", script)
        return asyncio.run(devices_of(ModelChoice(model="", device="all")))

    assert devices("print(2)") == ["cuda:0", "cuda:1"]
    assert devices("print(0)") == ["cpu"]
    with pytest.raises(WorkerError, match="could not be counted"):
        devices("exit(1)")


@pytest.mark.parametrize("device", ["tpu", "cpu,", "cpu,cuda:0", "all,cpu", "cuda:0,cuda:0"])
def test_a_bad_list_of_devices_is_refused_before_anything_starts(device, monkeypatch):
    monkeypatch.setattr("lensq.cli.up.run_all", None)
    for given in ({"args": ["up", "--device", device]}, {"args": ["up"]}):
        result = CliRunner().invoke(app, **given)
        assert (result.exit_code, device in result.stderr) == (2, True)
        monkeypatch.setenv("LENSQ_DEVICE", device)


@pytest.mark.slow
def test_a_device_that_is_not_here_is_refused_before_the_model_is_looked_for(tmp_path):
    async def scenario():
        async with open_pipeline(ModelChoice(model=str(tmp_path), device="cuda:99")):
            pass

    with pytest.raises(WorkerError, match="there is no device cuda:99"):
        asyncio.run(scenario())


@pytest.mark.slow
def test_two_cpu_engines_give_the_models_answers_and_encode_each_image_once(tiny):
    pictures = [Picture(60, 60, seed, "low") for seed in range(2)]
    rows = [PictureJob(picture, 100) for picture in pictures * 3]

    async def scenario():
        choice = ModelChoice(model=tiny, device="cpu,cpu", dtype="float32")
        async with open_pipeline(choice) as pipeline:
            assert pipeline.loaded.device == "cpu,cpu"
            await asyncio.gather(*map(pipeline.start, rows))
            assert len({*pipeline._engines._homes.values()}) == 2

    asyncio.run(scenario())
    for row in rows:
        expected = reference(tiny, ask(row.picture, "Hi")).token_ids
        assert row.outcome.choices[0].token_ids[: len(expected)] == expected
    cached = [row.outcome.usage.prompt_tokens_details.cached_tokens for row in rows]
    assert max(cached[:2]) < min(cached[2:])
