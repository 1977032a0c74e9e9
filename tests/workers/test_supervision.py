import asyncio
import sys
from pathlib import Path

import httpx2
import psutil
import pytest

from examples.local_service import free_port
from lensq.api.routes.monitoring import metrics
from lensq.engine.request import FormatHint, Sampling
from lensq.infra.health import serve_health
from lensq.infra.ipc import SharedMemory
from lensq.infra.settings import Settings
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.service.services import Services
from lensq.workers import child, engine_client, preprocessor_pool, worker
from lensq.workers.health import WorkerHealth
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import Row, open_pipeline
from lensq.workers.protocol import AddRequest, BuildPrompt, LocalCheckpoint
from tests.support.samples import TOKENS, Picture, ask, reference
from tests.support.waiting import alive, eventually


@pytest.fixture
def starts(monkeypatch):
    """Put the fragile child in place of both real ones, and count its starts."""
    started = []
    command = [sys.executable, str(Path(__file__).with_name("fragile_child.py"))]
    monkeypatch.setattr(child, "command_for", lambda name: started.append(name) or [*command, name])
    monkeypatch.setattr(preprocessor_pool, "TASK_SECONDS", 1)
    monkeypatch.setattr(engine_client, "STEP_SECONDS", 1)
    return started


def new_pool(model=""):
    (checkpoint := asyncio.Future()).set_result(LocalCheckpoint(model, "", None))
    return preprocessor_pool.PreprocessorPool(checkpoint)


async def preprocess(pool, word):
    """The fragile child's prompt is the word that it was given."""
    try:
        return (await pool.build_prompt(BuildPrompt([], word, FormatHint(), {}))).decode()
    except JobError as error:
        return error


def request_saying(word, number=0):
    return AddRequest(str(number), SharedMemory.of([word.encode()]), Sampling())


async def beside(keeper, calls):
    running = asyncio.create_task(keeper)
    try:
        return await asyncio.gather(*calls)
    finally:
        running.cancel()


@pytest.mark.parametrize(
    ("word", "cause"),
    [("die", "crashed"), ("hang", "did not answer in 1"), ("babble", "malformed")],
)
def test_a_job_that_brings_a_preprocessor_down_twice_fails_alone(starts, word, cause, monkeypatch):
    async def scenario():
        pool = new_pool()
        words = ("first", "a", word, "b")  # the first is so quick that the rest go together
        return await beside(pool.keep_one_running(), [preprocess(pool, x) for x in words])

    monkeypatch.setattr(preprocessor_pool, "GROUP_SECONDS", 100)
    _, before, failure, after = asyncio.run(scenario())
    assert failure.code == "invalid_image"
    assert before == "a"
    assert cause in failure.message
    assert after == "b"
    assert len(starts) >= 3


@pytest.mark.parametrize(("word", "cause"), [("die", "crashed"), ("hang", "did not answer in 1")])
def test_a_job_that_brings_the_engine_down_twice_alone_fails_alone(starts, word, cause):
    async def scenario():
        client = engine_client.EngineClient(ModelChoice(model=""))
        requests = [request_saying(x, n) for n, x in enumerate(["a", word, "b", "c"])]
        return await beside(client.keep_running(), map(client.answer, requests))

    outcomes = asyncio.run(scenario())
    assert [outcome.code for outcome in outcomes] == ["a", "engine_error", "b", "c"]
    assert cause in outcomes[1].message
    assert len(starts) == 4  # it died once in company and twice alone


def test_an_engines_fallbacks_reach_the_metrics(starts, tmp_path, redis_url):
    services = Services.connect(Settings(store=str(tmp_path), redis_url=redis_url, models=["m"]))

    def counted():
        return b'lensq_fallback_workers{model="m"} 1.0' in metrics(services).body

    async def scenario():
        working = worker.serve(services, ModelChoice(model="m"), WorkerHealth(), asyncio.Event())
        await beside(working, [asyncio.to_thread(eventually, counted)])

    assert not counted()
    asyncio.run(scenario())
    assert services.fleet.fallbacks("m") == [["graphs"]]


def test_a_frozen_engine_fails_the_health_check_until_another_has_loaded(starts, monkeypatch):
    monkeypatch.setattr(engine_client, "STEP_SECONDS", 600)
    monkeypatch.setattr(engine_client, "FROZEN_SECONDS", 0.3)
    port, health = free_port(), WorkerHealth()
    serve_health(port, health.is_healthy)

    def health_status():
        return httpx2.get(f"http://127.0.0.1:{port}/healthz", trust_env=False).status_code

    async def scenario():
        client = engine_client.EngineClient(ModelChoice(model=""), health)

        async def watch():
            for status in (200, 503, 200):
                await asyncio.to_thread(
                    eventually, lambda status=status: health_status() == status, 30
                )

        hang = client.answer(request_saying("hang"))
        return await beside(client.keep_running(), [watch(), hang])

    assert "froze" in asyncio.run(scenario())[1].message


def test_an_engine_that_hangs_while_it_reloads_stops_the_worker(starts, monkeypatch):
    monkeypatch.setattr(engine_client, "RELOAD_SECONDS", 0)

    async def scenario():
        client = engine_client.EngineClient(ModelChoice(model=""))
        running = asyncio.create_task(client.keep_running())
        await client.loaded
        monkeypatch.setattr(child, "command_for", lambda _: ["sleep", "60"])
        await asyncio.gather(running, client.answer(request_saying("die")))

    with pytest.raises(child.WorkerError, match=r"did not answer in .* while it started"):
        asyncio.run(scenario())


def test_a_child_that_is_killed_while_it_loads_is_started_again(starts, tmp_path):
    async def scenario():
        pool = new_pool(str(tmp_path / "died"))
        return await beside(pool.keep_one_running(), [preprocess(pool, "a")])

    assert asyncio.run(scenario()) == ["a"]
    assert len(starts) == 2


def test_a_preprocessor_that_died_while_idle_costs_the_next_job_nothing(starts, monkeypatch):
    monkeypatch.setattr(child, "STRIKES", 1)

    async def scenario():
        pool = new_pool()

        async def after_a_kill():
            await pool.ready.wait()
            [idle] = [x for x in psutil.Process().children() if "fragile" in "".join(x.cmdline())]
            idle.kill()
            await asyncio.to_thread(eventually, lambda: not alive(idle))
            return await preprocess(pool, "a")

        return await beside(pool.keep_one_running(), [after_a_kill()])

    assert asyncio.run(scenario()) == ["a"]
    assert len(starts) == 2


class PictureJob:
    def __init__(self, picture, tokens=TOKENS):
        self.picture, self.tokens, self.outcome = picture, tokens, None

    async def fetch(self):
        request = Recipe(prompt="Hi", detail="low", max_tokens=self.tokens).request("")
        request.ignore_eos = request.return_token_ids = True
        return Row("id", "tenant", request, [self.picture.png()])

    async def commit(self, outcome, page):
        self.outcome = outcome


@pytest.mark.slow
def test_the_real_pipeline_survives_killed_children_and_drops_cancelled_rows(tiny):
    rows = [PictureJob(Picture(60, 60, seed, "low"), 300) for seed in range(4)]

    async def scenario():
        async with open_pipeline(ModelChoice(model=tiny, dtype="float32")) as pipeline:
            room = await pipeline.single.room()
            tasks = [pipeline.start(row) for row in rows]
            assert await pipeline.single.room() == room - len(rows)
            while await pipeline.single.room() < room:  # until all are in the engine
                await asyncio.sleep(0.005)
            tasks.pop().cancel()
            children = psutil.Process().children()
            children = [x for x in children if "lensq.workers.child_main" in x.cmdline()]
            assert len(children) >= 2
            for process in children:
                process.kill()
            await asyncio.gather(*tasks)
            rows.insert(3, PictureJob(Picture(60, 60, 9, "low")))
            await pipeline.start(rows[3])

    asyncio.run(scenario())
    assert rows.pop().outcome is None
    for row in rows:
        expected = reference(tiny, ask(row.picture, "Hi")).token_ids
        assert row.outcome.choices[0].token_ids[:TOKENS] == expected
