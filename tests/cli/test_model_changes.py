"""`lensq run --url` while the server's workers change. The instant model never repeats itself."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from benchmarks.instant_service import instant_service
from lensq import Client
from lensq.cli.main import app
from lensq.run import remote
from tests.support.background import in_background
from tests.support.commands import lensq
from tests.support.documents import tiff_of
from tests.support.instant import instant_env
from tests.support.samples import Picture
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow

OLD, NEW = "", "5000"  # the worker's max_pixels, which is part of its fingerprint


@pytest.fixture(scope="module")
def server():
    with instant_service(claim_seconds="2") as server:
        yield server


@pytest.fixture
def deploy(server):
    def deploy(version):
        if "worker" not in server.roles or server.env.get("LENSQ_MAX_PIXELS", OLD) != version:
            server.env["LENSQ_MAX_PIXELS"] = version
            server.start("worker")

    deploy(OLD)
    return deploy


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.png").write_bytes(Picture(8, 8).png())
    (tmp_path / "in" / "b.tif").write_bytes(tiff_of(*[Picture(8, 8).image()] * 2))
    return ["run", "in", "--data-dir", "data", "--url", str(server.api.base_url)]


def invoke(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def texts(out):
    found = {json.loads(line)["text"] for line in out.splitlines()}
    assert len(found - {None}) == 3
    return found


def test_an_answer_is_used_again_only_while_the_server_has_the_model_that_gave_it(command, deploy):
    old = texts(invoke(*command).stdout)
    assert texts(invoke(*command).stdout) == old
    deploy(NEW)
    assert texts(invoke(*command).stdout).isdisjoint(old)
    deploy(OLD)
    assert texts(invoke(*command).stdout) == old


def test_a_run_that_finds_no_worker_waits_to_learn_the_model(command, deploy, server):
    old = texts(invoke(*command).stdout)
    server.kill("worker")
    with ThreadPoolExecutor() as threads:
        run = threads.submit(invoke, *command)
        eventually(lambda: server.api.get("/v1/jobs").json()["data"])
        deploy(NEW)
        assert texts(run.result().stdout).isdisjoint(old)
    assert server.api.get("/v1/jobs").json()["data"] == []


def test_another_models_output_takes_overwrite(command, deploy, tmp_path):
    invoke(*command, "-o", "out.jsonl")
    old = (tmp_path / "out.jsonl").read_text()
    deploy(NEW)
    assert "another model" in invoke(*command, "-o", "out.jsonl").stderr
    assert (tmp_path / "out.jsonl").read_text() == old
    assert invoke(*command, "-o", "out.jsonl", "--overwrite").exit_code == 0


def test_answers_from_workers_that_changed_in_mid_run_count_as_the_new_models(
    command, deploy, monkeypatch, tmp_path
):
    invoke(command[0], "in/a.png", *command[2:])
    start = remote._RemoteRun._start
    with monkeypatch.context() as patch:
        patch.setattr(remote._RemoteRun, "_start", lambda *x: deploy(NEW) or start(*x))
        assert "workers changed" in invoke(*command, "-o", "out.jsonl").stderr
    deploy(OLD)
    assert "another model" in invoke(*command, "-o", "out.jsonl").stderr
    assert "1 from an earlier run" in invoke(*command).stderr


@pytest.mark.parametrize(("answered_by", "resumed_by"), [(OLD, NEW), (NEW, OLD)])
def test_a_batch_that_another_model_answered_is_not_followed(
    command, deploy, server, monkeypatch, answered_by, resumed_by
):
    def interrupt(*_):
        raise KeyboardInterrupt

    start = remote._RemoteRun._start
    with monkeypatch.context() as patch:
        patch.setattr(remote._RemoteRun, "_start", lambda *x: deploy(answered_by) or start(*x))
        patch.setattr(remote._RemoteRun, "_follow_files", interrupt)
        invoke(*command)
    stale = {x.text for x in next(Client(command[-1]).batches()).results()}
    deploy(resumed_by)
    again = invoke(*command)
    assert "model has changed" in again.stderr
    assert texts(again.stdout).isdisjoint(stale)


def test_a_run_on_a_server_uses_the_answers_and_the_output_of_a_local_run(
    command, deploy, tmp_path
):
    lensq(*command[:-2], "--model", "instant", "-o", "out.jsonl", env=instant_env(tmp_path))
    local = texts((tmp_path / "out.jsonl").read_text())
    assert invoke(*command, "-o", "out.jsonl").exit_code == 0
    assert texts((tmp_path / "out.jsonl").read_text()) == local


def test_kill_stops_commands_that_wait_in_the_background_of_a_script(command, server):
    server.kill("worker")
    batch = Client(command[-1]).submit_batch([b"image"])
    for arguments in (command, ["batches", "watch", *command[-2:]]):
        with in_background(*arguments) as process:
            assert process.stderr.readline().startswith(("Waiting", "The newest"))
            process.terminate()
            assert process.wait(20) == 130
    batch.cancel()
    assert server.api.get("/v1/jobs").json()["data"] == []
