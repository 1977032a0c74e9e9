"""The unchanged engine on a simulated CUDA device, and a planted fault for each rule."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks.random_models.sizes import PUBLISHED
from lensq.engine.registry import FAMILIES
from tests.support.simulated_cuda.traffic import KINDS

pytestmark = pytest.mark.slow

# For each model: the most launches in a step with a new image, and the fewest KV tokens by card.
LIMITS = {
    "SmolVLM2-2.2B": (520, {24: 78_000, 48: 180_000, 80: 345_000}),
    "LLaVA-1.5-7B": (640, {24: 13_500, 48: 52_000, 80: 113_000}),
    "Phi-3.5-vision": (650, {24: 31_000, 48: 81_000, 80: 163_000}),
    "MiniCPM-Llama3-V-2.5": (630, {24: 30_000, 48: 175_000, 80: 420_000}),
    "Qwen2-VL-7B-AWQ": (950, {24: 215_000, 48: 575_000, 80: 1_140_000}),
    "Qwen2.5-VL-7B": (690, {24: 59_000, 48: 420_000, 80: 980_000}),
    "Qwen3-VL-8B": (770, {24: 17_500, 48: 157_000, 80: 375_000}),
}
# The most launches in a step with no image, by kind of request. A graph counts as one.
TEXT_LAUNCHES = dict.fromkeys(KINDS, 55) | {"greedy": 24, "everything": 125}
SMALL = {"model": "SmolVLM2-2.2B", "cut": True}


@pytest.fixture(scope="module")
def trial():
    """Runs `simulated_cuda.trial.trial` in one child process, so that torch is imported once."""
    environment = {name: x for name, x in os.environ.items() if not re.search("TRITON|ALLOC", name)}
    with subprocess.Popen(
        [sys.executable, "-m", "tests.support.simulated_cuda"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=environment,
        cwd=Path(__file__).parents[2],
    ) as child:

        def run(**arguments):
            print(json.dumps(arguments), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield run


def broken_rules(report, model, card=24):
    """For each rule that the report breaks, how."""
    image_launches, kv_floors = LIMITS[model]
    steps = [(kind, step) for kind, own in report["steps"].items() for step in own]

    def ceiling(kind, step):
        sampler = TEXT_LAUNCHES.get(kind, TEXT_LAUNCHES["greedy"])
        return sampler + image_launches * step["image"]

    found = {
        "errors": [*report["raised"], *(x for _, step in steps for x in step["errors"])],
        "fallbacks": report["fallbacks"] and report["log"],
        "waits": [step["waits"] for _, step in steps if len(step["waits"]) > 1],
        "launches": [
            (kind, x["launches"]) for kind, x in steps if x["launches"] > ceiling(kind, x)
        ],
        "compiles": [name for _, step in steps for name in step["compiles"]],
        "memory": report["kv_tokens"] < kv_floors[card] and report["kv_tokens"],
    }
    return {rule: how for rule, how in found.items() if how}


def test_every_family_is_simulated():
    simulated = {FAMILIES[PUBLISHED[model].config["model_type"]] for model in LIMITS}
    assert simulated == set(FAMILIES.values())


@pytest.mark.parametrize("model", LIMITS)
def test_every_kind_of_request_keeps_the_rules_on_24_gb(trial, model):
    report = trial(model=model, kinds=[*KINDS, "photo"])
    assert broken_rules(report, model) == {}
    assert report["expandable_segments"]
    assert list(report["steps"]) == [*KINDS, "photo"]
    for kind, steps in report["steps"].items():
        assert any(step["image"] for step in steps), kind
        assert any(step["replayed"] for step in steps), kind
        assert any(step["waits"] for step in steps), kind
        assert any(step["drafts"] for step in steps) == (kind in ("drafts", "everything")), kind


@pytest.mark.parametrize("card", [48, 80])
@pytest.mark.parametrize("model", LIMITS)
def test_larger_cards_keep_the_rules(trial, model, card):
    assert broken_rules(trial(model=model, card=card, kinds=["photo"]), model, card) == {}


def test_qwen3_8b_takes_its_largest_image_on_24_gb_with_every_graph_captured(trial):
    report = trial(model="Qwen3-VL-8B", graphs="all", kinds=["photo", "largest", "everything"])
    assert broken_rules(report, "Qwen3-VL-8B") == {}
    assert report["log"] == ["images keep up to 16777216 pixels; a lower max_pixels is much faster"]


def test_fp8_keeps_the_rules_and_leaves_more_for_the_cache(trial):
    report = trial(model="Qwen2.5-VL-7B", quantize="fp8", kinds=["greedy"])
    assert broken_rules(report, "Qwen2.5-VL-7B").keys() <= {"launches"}  # each matmul rounds first
    assert report["kv_tokens"] > 165_000


@pytest.mark.parametrize(("free", "said_in"), [(20.5, "log"), (18.9, "raised")])
def test_a_card_too_small_for_the_largest_image_names_a_max_pixels_that_fits(trial, free, said_in):
    (said,) = trial(model="Qwen3-VL-8B", free=free)[said_in]
    max_pixels = int(re.search(r"a max_pixels of (\d+) fits", said)[1])
    report = trial(model="Qwen3-VL-8B", free=free, max_pixels=max_pixels, kinds=["largest"])
    assert broken_rules(report, "Qwen3-VL-8B").keys() == {"memory"}
    assert report["log"] == []


def test_weights_that_do_not_fit_are_named_as_the_cause(trial):
    (said,) = trial(model="Qwen3-VL-8B", free=15)["raised"]
    assert re.fullmatch("the weights of .* do not fit on cuda:0", said)


@pytest.mark.parametrize(
    ("fault", "rule", "evidence"),
    [
        ("a mask stays on the host", "errors", "on two devices"),
        ("a download is not awaited", "errors", "before it has arrived"),
        ("Triton gets a host tensor", "fallbacks", "_tower is given a pointer to the host"),
        ("the decoder reads a value", "fallbacks", "reading a value while a graph is captured"),
        ("top-p reads a value", "waits", "reading a value at lensq.engine.sampling.sampler"),
        ("an upload is not pinned", "waits", "not pinned"),
        ("graphs are not replayed", "launches", "top-p"),
        ("a kernel is specialised on a step's sizes", "compiles", "_decode"),
    ],
)
def test_a_planted_fault_breaks_its_rule(trial, fault, rule, evidence):
    report = trial(**SMALL, kinds=["top-p"], fault=fault)
    assert evidence in str(broken_rules(report, SMALL["model"])[rule])


def test_the_model_that_faults_are_planted_in_breaks_no_rule_without_them(trial):
    assert broken_rules(trial(**SMALL, kinds=["top-p"]), SMALL["model"]) == {}


def test_a_larger_peak_breaks_the_floor_on_kv_tokens(trial):
    report = trial(model="Qwen2.5-VL-7B", fault="a step holds 4 GiB more")
    assert broken_rules(report, "Qwen2.5-VL-7B").keys() == {"memory"}


def test_a_photo_is_answered_on_24_gb_where_no_kernel_compiles(trial):
    report = trial(model="Qwen3-VL-2B", kinds=["photo"], fault="nothing compiles")
    assert {"tower_attention", "paged_attention", "add_rms_norm", "graphs"} < {*report["fallbacks"]}
    assert "overlap" not in report["fallbacks"]
    assert "Failed to find C compiler" in report["log"][0]
    assert (
        report["raised"] == [x for step in report["steps"]["photo"] for x in step["errors"]] == []
    )
