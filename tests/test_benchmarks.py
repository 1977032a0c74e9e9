"""The benchmarks run, on the tiny model. No figure is judged here."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from benchmarks import agreement, gpu, gpu_checks, gpu_levers, host_step, throughput
from benchmarks.accuracy import __main__ as accuracy
from benchmarks.limit import Chip, least_seconds
from benchmarks.workloads import WORKLOADS, Timing, require_same_tokens
from examples.local_service import free_port
from examples.photos import photo_paths
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.executor import startup
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.models.family import family_of
from lensq.kernels.cpu.backend import CpuKernels
from tests.support.engine_driver import Driver
from tests.support.samples import Picture, ask, for_engine

pytestmark = pytest.mark.slow


def test_the_gpu_command_runs_to_its_end_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu_checks, "CROWD", 20)
    monkeypatch.setitem(WORKLOADS, "caption", replace(WORKLOADS["caption"], tokens=8))
    options = ["--device", "cpu", "--model", "smolvlm", "--families", "qwen3", "awq", "--jobs", "2"]
    monkeypatch.setattr(sys, "argv", ["gpu", *options])
    gpu.main()
    out, report, _ = capsys.readouterr().out.split("```")
    assert out.count("kernels agree") == 3
    assert out.count("100.0% of the reference's tokens") == 3
    assert out.count("caption jobs/s") == 2
    assert out.count("\ncaption ") == 1
    assert out.count("\ntiled ") == 1
    assert re.search(r"tower [\d.]+, prefill [\d.]+, decode [\d.]+", report)
    assert all(re.search(rf"{lever}[a-z ]* \d", report) for lever in gpu_levers.OFF)
    assert f"torch {torch.__version__}" in report
    assert "9 checks passed, 0 problems" in report
    assert len(report.splitlines()) < 20


@pytest.mark.parametrize("lever", ["graphs", "overlap", "grouped admission", "drafts"])
def test_a_lever_is_timed_against_an_engine_that_lacks_only_that(tiny, monkeypatch, lever):
    monkeypatch.setattr(gpu_levers, "Engine", lambda checkpoint, options, runtime: runtime)
    on, off = (gpu_levers._engine(Checkpoint(tiny), "cpu", x) for x in (None, lever))
    lost = [name for name, value in vars(on).items() if value and not getattr(off, name)]
    assert lost == [*gpu_levers.OFF[lever]]


def test_the_gpu_command_fails_and_says_so_where_an_engine_falls_back(tiny, monkeypatch, capsys):
    def start(self, name):
        monkeypatch.setattr(startup, "check_overlap", lambda _: 1 / 0)
        Driver(tiny, runtime={"overlap": True}, kernels="reference")

    monkeypatch.setattr(gpu.Run, "beside_transformers", start)
    monkeypatch.setattr(sys, "argv", ["gpu", "--device", "cpu", "--families"])
    with pytest.raises(SystemExit, match="1"):
        gpu.main()
    assert "PROBLEM overlap falls back" in capsys.readouterr().out.split("```")[1]


def test_the_gpu_command_reports_kernels_that_go_wrong_only_in_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_checks, "CROWD", 2)
    monkeypatch.setattr(startup, "check_for", lambda *_: {})
    monkeypatch.setattr(CpuKernels, "tower_rope", lambda self, qkv, cos, sin: qkv)
    run = gpu.Run(tmp_path, "cpu", jobs=1)
    run.family("qwen2")
    assert "tower_rope" in run.report.problems[0]
    assert "the engine has" in run.report.problems[1]


def test_the_gpu_command_needs_none_of_the_services_libraries():
    absent = ["boto3", "fastapi", "numba", "psutil", "pydantic", "redis", "skimage"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "import benchmarks.gpu, lensq.kernels.triton.backend"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_throughput_command_prints_every_side(tiny, tmp_path, monkeypatch, capsys):
    """The peer is another lensq, since any server with OpenAI's API will do."""
    port, workloads = free_port(), ["questions", "extract"]
    command = f"{sys.executable} -m lensq up --model {tiny} --port {port} --data-dir {tmp_path}"
    options = ["--model", tiny, "--workloads", *workloads, "--jobs", "2", "--rounds", "1"]
    options += ["--alone", "1"]
    options += ["--sides", "engine", "batch", "--dtype", "float32"]
    options += ["--peer", f"http://127.0.0.1:{port}/v1", "--peer-command", command]
    monkeypatch.setattr(sys, "argv", ["throughput", *options])
    throughput.main()
    table, summary = (part.splitlines()[1:] for part in capsys.readouterr().out.split("\n\n"))
    sides = ["peer", "engine", "batch"]
    assert [row.split()[:2] for row in table] == [[x, side] for x in workloads for side in sides]
    assert [(row.split()[0], len(row.split())) for row in summary] == [(x, 5) for x in sides]


def test_float32_agrees_with_itself_and_a_spoiled_int8_does_not(tiny, monkeypatch, capsys):
    monkeypatch.setattr(agreement, "SAMPLING", replace(agreement.SAMPLING, max_tokens=4))
    monkeypatch.setattr(startup, "check_for", lambda *_: {})
    monkeypatch.setattr(CpuKernels, "quantizations", ("int8",))
    monkeypatch.setattr(CpuKernels, "int8_linear", lambda self, w, *rest: self.linear(-w, *rest))
    agreement.report(tiny, photo_paths()[:1], "float32", "int8")
    right, spoiled = (row.split() for row in capsys.readouterr().out.splitlines()[2:])
    assert right[2:] == ["100.0%", "0.0000"]
    assert spoiled[:2] == ["float32+int8", right[1]]
    assert float(spoiled[2][:-1]) < 90


def test_the_accuracy_command_scores_each_kind_of_task(real, monkeypatch, capsys):
    options = ["--models", real, "--pictures", "2", "--tasks", "shape", "is it there", "parcel"]
    monkeypatch.setattr(sys, "argv", ["accuracy", *options])
    accuracy.main()
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-4:]]
    assert [row[0] for row in rows] == ["classification", "yes/no", "extraction", "all"]
    assert all(0 < float(row[1]) <= 100 and row[4] == "0.0" for row in rows), rows


def test_four_steps_in_five_replay_a_graph_when_answers_are_uneven(models):
    engine = host_step.stubbed_engine(Checkpoint(models("qwen3")), drafts=True)
    counted = host_step.measure(engine, host_step.Traffic(), steps=150, step_ms=0)
    assert counted["sequences"] > 220
    assert 0 < counted["eager"] <= 0.2


def test_sides_that_saw_different_tokens_are_not_compared():
    with pytest.raises(SystemExit, match="different numbers of tokens"):
        require_same_tokens([Timing(2, 1.0, 160, 128), Timing(2, 1.0, 162, 128)])


def test_the_limit_counts_a_caption_job(real):
    """213 GFLOP for the tile, 31 for 144 tokens through 106 M weights, and 4 for 64 logits."""
    checkpoint = Checkpoint(real)
    conversation = ask(Picture(9, 9, detail="low"), "Describe this image in detail.")
    prompt = InputProcessor(checkpoint).build(for_engine(conversation))
    family, chip = family_of(checkpoint), Chip(flops=1e9, bandwidth=1e12)
    assert least_seconds(family, [prompt], 64, chip) == pytest.approx(213 + 31 + 4, rel=0.01)
    # A second job like it adds only its answer: 63 tokens and 64 logits.
    both = 2 * least_seconds(family, [prompt] * 2, 64, chip)
    assert both == pytest.approx(213 + 31 + 4 + 14 + 4, rel=0.01)
