"""The benchmarks run, on the tiny model. No figure is judged here."""

import subprocess
import sys

import pytest

from benchmarks import gpu, gpu_checks
from benchmarks.limit import Chip, least_seconds
from benchmarks.workloads import Timing, require_same_tokens
from lensq.engine import engine
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.models.registry import family_of
from lensq.engine.prompter import Prompter
from lensq.kernels.cpu.backend import CpuKernels
from tests.samples import Picture, ask, for_engine


def test_the_gpu_command_runs_to_its_end_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(gpu_checks, "CROWD", 20)
    options = ["--device", "cpu", "--model", "smolvlm", "--families", "qwen3", "awq", "--jobs", "2"]
    monkeypatch.setattr(sys, "argv", ["gpu", *options])
    gpu.main()
    out = capsys.readouterr().out
    assert (out.count("kernels agree"), out.count("100.0% of the reference's tokens")) == (3, 3)
    assert (out.count("caption jobs/s"), out.count("\ncaption "), out.count("\ntiled ")) == (
        2,
        1,
        1,
    )


def test_the_gpu_command_reports_kernels_that_go_wrong_only_in_the_engine(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_checks, "CROWD", 2)
    monkeypatch.setattr(engine, "check_for", lambda *_: {})
    monkeypatch.setattr(CpuKernels, "tower_rope", lambda self, qkv, cos, sin: qkv)
    run = gpu.Run(tmp_path, "cpu", jobs=1)
    run.family("qwen2")
    assert ["tower_rope" in run.problems[0], "the engine has" in run.problems[1]] == [True, True]


def test_the_gpu_command_needs_none_of_the_services_libraries():
    absent = ["boto3", "fastapi", "numba", "psutil", "pydantic", "redis", "skimage"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "import benchmarks.gpu, lensq.kernels.gpu.backend"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_the_throughput_command_prints_every_side(tiny):
    options = ["--model", tiny, "--workloads", "tiled", "--jobs", "2", "--rounds", "1"]
    out = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.throughput", *options], text=True
    )
    rows = [line[10:].split("  ")[0] for line in out.splitlines()[1:]]
    assert rows == ["transformers", "lensq engine", "lensq service"]


def test_sides_that_saw_different_tokens_are_not_compared():
    with pytest.raises(SystemExit, match="different numbers of tokens"):
        require_same_tokens([Timing(2, 1.0, 160, 128), Timing(2, 1.0, 162, 128)])


def test_the_limit_counts_a_caption_job(real):
    """213 GFLOP for the tile, 31 for 144 tokens through 106 M weights, and 4 for 64 logits."""
    checkpoint = Checkpoint(real)
    conversation = ask(Picture(9, 9, detail="low"), "Describe this image in detail.")
    prompt = Prompter(checkpoint).build(for_engine(conversation))
    seconds = least_seconds(family_of(checkpoint), prompt, Chip(flops=1e9, bandwidth=1e12))
    assert seconds == pytest.approx(213 + 31 + 4, rel=0.01)
