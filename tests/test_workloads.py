"""What the benchmarks ask of each side."""

import io
import sys
from itertools import repeat
from statistics import mean

import pytest
from PIL import Image

from benchmarks import throughput
from benchmarks.workloads import WORKLOADS


@pytest.mark.parametrize(
    ("name", "ends"), [("caption", (32, 96)), ("rubric", (4, 12)), ("qwen-long", (200, 350))]
)
def test_set_lengths_are_uneven_and_seeded_around_the_same_mean(name, ends):
    workload = WORKLOADS[name]

    def lengths(jobs):
        return [job.body("m")["max_tokens"] for job in workload.draw(repeat(b""), jobs)]

    drawn = lengths(workload.jobs)
    assert (min(drawn), max(drawn)) == ends
    assert drawn == lengths(workload.jobs) != sorted(drawn)
    assert {mean(lengths(jobs)) for jobs in range(1, 40)} == {workload.tokens}


def test_pages_are_drawn_once_each_at_200_dpi_and_the_model_ends_their_answers(tmp_path):
    first, second = (Image.new("RGB", (72, 144), colour) for colour in ("white", "black"))
    first.save(tmp_path / "a.pdf", save_all=True, append_images=[second], resolution=72)
    pages = WORKLOADS["pages"]
    jobs = pages.draw(images := pages.images([], tmp_path / "a.pdf"), 2)
    assert [Image.open(io.BytesIO(x)).size for x in {job.jpeg for job in jobs}] == [(200, 400)] * 2
    assert {(job.tokens, job.body("m")["ignore_eos"]) for job in jobs} == {(pages.tokens, False)}
    with pytest.raises(SystemExit, match="only 2 pages"):
        pages.draw(images, 1)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ("--workloads pages", "needs a file as --pdf"),
        ("--sides transformers", "leave out extract"),
        ("--sides", "or a --peer"),
    ],
)
def test_a_run_that_cannot_finish_starts_nothing(options, reason, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["throughput", *options.split()])
    with pytest.raises(SystemExit):
        throughput.main()
    assert reason in capsys.readouterr().err
