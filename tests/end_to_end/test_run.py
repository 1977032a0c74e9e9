import json
import shutil
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from lensq.cli import progress
from lensq.cli.main import app
from lensq.protocol.answer_line import AnswerLine
from tests.support.background import in_background
from tests.support.batch_driver import jsonl
from tests.support.commands import Command, lensq
from tests.support.documents import tiff_of
from tests.support.instant import instant_env
from tests.support.samples import TOKENS, Picture, ask, data_url, expected_text, for_api
from tests.support.waiting import eventually

pytestmark = pytest.mark.slow


@pytest.fixture
def options(tiny, tmp_path):
    return ["--model", tiny, "--dtype", "float32", "--data-dir", tmp_path]


def lines_of(text):
    lines = [json.loads(line) for line in text.splitlines()]
    found = {f"{x['input'].rpartition('/')[2]}{x.get('page', '')}": x for x in lines}
    assert len(found) == len(lines)
    return found


def test_each_file_gets_its_answer_or_its_own_error_and_a_rerun_does_only_what_changed(
    tiny, tmp_path, options, s3, bucket
):
    pictures = {name: Picture(150, 90, n) for n, name in enumerate(["a é.png", "b.jpg", "c.png"])}
    (tmp_path / "deep").mkdir()
    (tmp_path / "a é.png").write_bytes(pictures["a é.png"].png())
    (tmp_path / "deep" / "b.jpg").write_bytes(pictures["b.jpg"].png())
    (tmp_path / "cut.png").write_bytes(pictures["b.jpg"].png()[:300])
    (tmp_path / ".DS_Store").write_bytes(b"")
    s3.put_object(Bucket=bucket, Key="in/c.png", Body=pictures["c.png"].png())
    (tmp_path / "scan.tif").write_bytes(tiff_of(*(x.image() for x in pictures.values())))
    pictures |= {f"scan.tif{n}": x for n, x in enumerate(pictures.values(), 1)}
    output = tmp_path / "out.jsonl"
    asked = ["--prompt", "Hi", "--max-tokens", TOKENS, "-o", output, *options]
    for resumed in ("", "5 from an earlier run, "):
        code, out, err = lensq("run", tmp_path, "missing.png", f"s3://{bucket}/in", *asked)
        lines = lines_of(output.read_text())
        assert code == 1
        assert out == ""
        assert f"8/8 rows, {resumed}2 failed" in err
        assert "Skipped 1 " in err
        assert "truncated" in lines.pop("cut.png")["error"]["message"]
        assert "No such file" in lines.pop("missing.png")["error"]["message"]
        assert {name: (line["text"], line["error"]) for name, line in lines.items()} == {
            name: (expected_text(tiny, picture, "Hi"), None) for name, picture in pictures.items()
        }
        pictures["b.jpg"] = Picture(150, 90, 7)
        (tmp_path / "deep" / "b.jpg").write_bytes(pictures["b.jpg"].png())


def test_a_jsonl_runs_as_written_or_by_the_recipe_and_max_pixels_reaches_the_model(
    models, tmp_path
):
    model, picture, other = models("qwen2.5"), Picture(300, 200, max_pixels=9000), Picture(60, 60)
    body = {"messages": for_api(ask(other, "Own")), "max_tokens": TOKENS}
    rows = [
        {"custom_id": "image", "image_url": data_url(picture.png())},
        {"custom_id": "body", "body": body},
        {"custom_id": "model", "body": body | {"model": "gpt"}},
    ]
    (tmp_path / "a.jsonl").write_bytes(jsonl(rows))
    options = ["--model", model, "--dtype", "float32", "--data-dir", tmp_path, "--prompt", "Hi"]
    asked = ["--max-pixels", 9000, "--max-tokens", TOKENS]
    lines = lines_of(lensq("run", tmp_path / "a.jsonl", *asked, *options)[1])
    assert lines["image"]["text"] == expected_text(model, picture, "Hi")
    assert lines["image"]["text"] != expected_text(model, Picture(300, 200), "Hi")
    assert lines["body"]["text"] == expected_text(model, other, "Own")
    assert lines["model"]["line"] == 3
    assert lines["model"]["error"]["code"] == "model_not_found"


def test_an_interrupted_run_keeps_what_finished_leaves_no_process_and_resumes(tmp_path):
    """With the instant model, which never says the same twice."""
    env = instant_env(tmp_path)
    (photos := tmp_path / "photos").mkdir()
    for n in range(150):
        (photos / f"{n}.png").write_bytes(Picture(8, 8, n).png())
    output = tmp_path / "out.jsonl"
    arguments = ["run", photos, "--model", "instant-0.02", "--data-dir", tmp_path]
    code, out, err = lensq(*arguments, "--sample", 5, env=env)
    answered = lines_of(out)
    assert code == 0
    assert len(answered) == 5
    assert "All 150, going by these 5: about 12,000 prompt tokens, 2,400 answer tokens" in err
    for stop, code in [(Command.press_ctrl_c, 130), (lambda x: x.process.kill(), -signal.SIGKILL)]:
        output.write_text("")
        with Command(*arguments, "-o", output, stderr=subprocess.PIPE, env=env) as run:
            eventually(lambda: output.read_text().count("\n") > len(answered))
            assert run.family("lensq.workers.engine_process.main")
            stop(run)
            assert "Traceback" not in run.process.communicate()[1]
            assert run.process.returncode == code
        answered.update(lines_of(output.read_text()) | answered)
        assert len(answered) < 150
    code, out, _ = lensq(*arguments, env=env)
    assert code == 0
    assert len(lines := lines_of(out)) == 150
    assert {name: lines[name] for name in answered} == answered
    arguments += ["--quantize", "int8"]
    assert "another model, dtype, quantization" in lensq(*arguments, "-o", output, env=env)[2]
    [(name, line)] = lines_of(lensq(*arguments, "--sample", 1, env=env)[1]).items()
    assert line["text"] != lines[name]["text"]


def test_a_run_that_cannot_start_says_why_and_spoils_no_file(tiny, tmp_path, options, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    line = '{"input": "a.png", "text": "", "error": null, "finish_reason": "stop"}\n'
    (photo := tmp_path / "a.png").write_bytes(Picture(8, 8).png())
    (earlier := tmp_path / "out.jsonl").write_text(line)
    (theirs := tmp_path / "pairs.jsonl").write_text('{"input": "a", "output": "b"}\n')
    (typo := tmp_path / "typo.json").write_text('{"type": "OBJECT"}')
    (wide := tmp_path / "wide.jsonl").write_text("{}\n{}\n", "utf-16")
    (empty := tmp_path / "empty").mkdir()
    broken = shutil.copytree(tiny, tmp_path / "model", ignore=lambda *_: ["tokenizer.json"])
    for arguments, cause in [
        ([empty], "there are no files"),
        (["phots", "-o", earlier], "no such file or folder as phots"),
        (["https://example.invalid/a.png"], "not a file, a folder or an s3:// URL"),
        ([photo, "--prompt", "\udcff"], "--prompt"),
        ([photo, "--max-pixels", 5000], "has no max_pixels"),
        ([photo, "-o", theirs], "not an earlier output"),
        ([photo, "-o", photo], "does not write .png"),
        ([photo, "-o", earlier], "--overwrite"),
        ([photo, earlier], "is -o missing"),
        ([photo, "--schema", theirs.with_suffix(".json")], "No such file"),
        ([photo, "--schema", photo], "not a JSON schema"),
        ([photo, "--schema", typo], "Invalid type: OBJECT"),
        ([photo, "--chat-template-kwargs", "{a}"], "--chat-template-kwargs is not JSON"),
        ([photo, "--chat-template-kwargs", "[]"], "--chat-template-kwargs: "),
        ([photo, "--repetition-penalty", 0], "--repetition-penalty: "),
        ([photo, "--schema", wide], "save it as UTF-8"),
        ([wide], "the file is not UTF-8 text"),
        ([theirs, "--no-format-hint"], "--no-format-hint would do nothing"),
        ([theirs, "--prompt", "Hi"], "--prompt would do nothing"),
        ([photo, "-o", earlier, "--overwrite", "--model", broken], "could not be loaded: "),
    ]:
        others = options[2:] if "--model" in arguments else options
        result = CliRunner().invoke(app, [*map(str, ["run", *others, *arguments])])
        assert result.exit_code == 2, result
        assert cause in result.stderr, result
    assert photo.read_bytes() == Picture(8, 8).png()
    assert earlier.read_text() == line


def test_kill_stops_a_run_in_the_background_of_a_script_and_ctrl_c_does_not(tmp_path):
    for n in range(200):
        (tmp_path / f"{n}.png").write_bytes(Picture(8, 8, n).png())
    (output := tmp_path / "out.jsonl").touch()
    arguments = [*tmp_path.glob("*.png"), "--model", "instant-0.2", "--data-dir", tmp_path]
    with in_background("run", *arguments, "-o", output, env=instant_env(tmp_path)) as run:
        eventually(output.read_text)
        run.send_signal(signal.SIGINT)
        done = output.read_text().count("\n")
        eventually(lambda: output.read_text().count("\n") > done + 2)
        run.terminate()
        assert "Traceback" not in run.communicate(timeout=20)[1]
        assert run.returncode == 130


def test_progress_gives_the_rate_and_time_left_of_what_the_model_answers(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    (shown := progress.Progress()).expect(100)
    with shown.answering():
        for _ in range(30):
            shown.count(AnswerLine(input="a"), resumed=True)
        for now in range(2, 21, 2):  # noqa: B007
            shown.count(AnswerLine(input="a"), resumed=False)
    status = "40/100 files, 30 from an earlier run, 0.5 files/s, 0:02:00 left"
    assert status in capsys.readouterr().err


def test_only_the_workers_children_load_torch():
    modules = "lensq.run.driver, lensq.run.local, lensq.workers.worker, lensq.api.app"
    modules += ", lensq.service.tasks.runner"
    script = f"import sys, {modules}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def test_a_preprocessor_loads_a_model_without_torch(tiny):
    script = f"""
import sys
from lensq.workers.preprocess.main import LocalCheckpoint, load
load(LocalCheckpoint("tiny", {tiny!r}, None))
print([name for name in sys.modules if name.startswith("torch.")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
