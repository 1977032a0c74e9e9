"""The commands that talk to a server, called in this process."""

import csv
import json
import signal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from lensq.cli.main import app
from lensq.infra.settings import LOCAL_TENANT
from lensq.run import remote
from lensq.run.driver import sample_of
from lensq.service.batches.records import WORK
from tests.support.samples import Picture
from tests.support.service import FLAG, IDLE


@pytest.fixture
def lensq(service, tmp_path, monkeypatch):
    """Returns the exit code, standard output and standard error."""

    def lensq(*arguments):
        result = CliRunner().invoke(app, [*map(str, arguments)], catch_exceptions=False)
        return result.exit_code, result.stdout, result.stderr

    monkeypatch.setenv("LENSQ_URL", service.url)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    return lensq


@pytest.fixture
def run(service, tmp_path):
    (tmp_path / "in").mkdir()
    for n in range(12):
        (tmp_path / "in" / f"{n}.png").write_bytes(Picture(8, 8, n).png())
    return ["run", "in", "--url", service.url, "--data-dir", "data", "--detail", "low"]


def sheet(name):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return sorted(csv.DictReader(file), key=lambda row: row["input"])


def test_a_sample_estimates_the_whole_counts_towards_it_and_leaves_its_output_alone(
    lensq, run, client
):
    run += ["--max-tokens", 4, "-o", "in/out.csv"]
    lensq(*run, "--sample", 3, "--prompt", "A first try")
    code, _, err = lensq(*run, "--sample", 3)
    assert code == 0
    assert len(sheet("in/out.sample.csv")) == 3
    assert not (Path("in/out.csv").exists())
    tokens = float(f"{4 * next(client.batches()).state.usage.input_tokens:.2g}")
    assert f"All 12, going by these 3: about {tokens:,.0f} prompt tokens, 48 answer tokens" in err
    assert "Time: about 0:00:" in err
    assert "12/12 files, 3 from an earlier run" in lensq(*run)[2]
    whole = sheet("in/out.csv")
    assert "Time: unknown" in lensq(*run, "--sample", 3)[2]
    assert sheet("in/out.csv") == whole
    assert len(whole) == 12


@given(st.integers(1, 300), st.integers(1, 40))
def test_a_sample_is_spread_out_and_the_same_each_time(total, size):
    chosen, size = [*sample_of(range(total), total, size)], min(size, total)
    assert chosen == [*sample_of(range(total), total, size)]
    assert len(chosen) == size
    assert all(n * total // size <= x < (n + 1) * total // size for n, x in enumerate(chosen))


def test_a_run_that_was_cut_off_follows_its_batches_and_results_gives_the_same_sheet(
    lensq, run, client, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    Path("schema.json").write_text(json.dumps(FLAG))
    Path("in/notes.txt").write_text("text")
    run += ["--schema", "schema.json", "-o", "run.csv"]
    with monkeypatch.context() as patch:
        patch.setattr(remote, "BATCH_BYTES", 2000)
        patch.setattr(remote._RemoteRun, "_follow_files", interrupt)
        code, _, err = lensq(*run)
    ids = [line.rpartition("/")[2] for line in err.splitlines() if line.startswith("Started")]
    assert code == 130
    assert len(ids) == 2
    code, _, err = lensq(*run)
    assert code == 1
    assert err.count("Following") == 2
    assert "Started" not in err
    assert [lensq("batches", "results", x, "-o", f"{x}.csv")[0] for x in ids] == [0, 1]
    assert sheet(f"{ids[0]}.csv") + sheet(f"{ids[1]}.csv") == sheet("run.csv")
    assert [row["ok"] in ("true", "false") for row in sheet("run.csv")] == [True] * 12 + [False]
    assert json.loads(lensq("batches", "results", "--failed")[1])["input"] == "in/notes.txt"
    code, _, err = lensq("batches", "results", "-o", "run.csv")
    assert code == 2
    assert "--overwrite" in err


def test_a_batch_is_listed_cancelled_watched_retried_and_deleted(lensq, client):
    batch = client.submit_batch([b"image"], model=IDLE, metadata={"name": "a\x1b[2J"})
    next(x for x in batch.progress() if x.status == "in_progress")
    line = lensq("batches", "list")[1].splitlines()[1]
    assert line.split()[3:] == ["waiting", "for", "a", "worker", "0/1", "0", "'a\\x1b[2J'"]
    assert lensq("batches", "results", "--so-far")[:2] == (0, "")
    assert lensq("batches", "cancel", batch.id)[0] == 0
    code, _, err = lensq("batches", "watch", batch.id)
    assert code == 1
    assert "Cancelled: 1/1 rows, 1 failed" in err
    again = lensq("batches", "retry", batch.id)[1].strip()
    newest = json.loads(lensq("batches", "list", "--json", "--limit", 1)[1])
    assert newest["id"] == again
    assert newest["retry_of"] == batch.id
    assert lensq("batches", "delete", again)[0] == 0
    code, _, err = lensq("batches", "watch", again)
    assert code == 2
    assert "`lensq batches list`" in err


def test_the_options_of_a_recipe_reach_the_server(lensq, run, client, service):
    run += ["--sample", 1, "--max-tokens", 2, "--no-format-hint", "--skip-special-tokens"]
    run += ["--chat-template-kwargs", '{"enable_thinking": false}', "--repetition-penalty", 1.5]
    code, out, err = lensq(*run)
    assert code == 0, err
    assert json.loads(out)["length_reason"] == "max_tokens"
    assert "1 cut off at the limit on tokens; raise --max-tokens" in err
    work = service.store / WORK / LOCAL_TENANT / next(client.batches()).id
    [chunk] = work.glob("*/chunks/0")
    assert (
        json.loads(chunk.read_text().splitlines()[0])["recipe"].items()
        >= {
            "format_hint": False,
            "skip_special_tokens": True,
            "chat_template_kwargs": {"enable_thinking": False},
            "repetition_penalty": 1.5,
        }.items()
    )


def test_a_command_that_cannot_run_says_what_to_do(lensq, service, run, monkeypatch):
    keyed = ["--url", service.keyed_url]
    for arguments, advice in [
        (["batches", "list", *keyed], "set LENSQ_API_KEY"),
        (["batches", "list", "--url", "localhost"], "must start with http"),
        (["batches", "watch", *keyed, "--api-key", "other"], "start one with `lensq run --url`"),
        ([*run, "s3://photos/a", "--sample", 2], "--sample needs local images"),
        ([*run, "-o", "in"], "-o takes a file"),
        ([*run, "--dtype", "float32"], "the server's workers choose"),
        ([*run, "--quantize", "int8"], "the server's workers choose"),
        (["run", "in", "--url", ""], "name the server"),
        (["run", "in", "-o", "missing/a.csv"], "This runs here, though LENSQ_URL is set"),
    ]:
        code, _, err = lensq(*arguments)
        assert code == 2, err
        assert advice in err, err
    monkeypatch.setenv("LENSQ_API_KEY", "other")
    assert lensq("batches", "list", *keyed)[0] == 0
