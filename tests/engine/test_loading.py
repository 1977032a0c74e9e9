import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.specs import Text, Vision, smolvlm
from lensq.engine.request import ModelError
from lensq.kernels.check import KernelMismatchError
from lensq.kernels.cpu.backend import CpuKernels
from lensq.kernels.reference import Kernels
from tests.support.engine_driver import Driver
from tests.support.oracles import tensors_in
from tests.support.samples import Picture, ask, assert_same, reference

CONVERSATION = ask(Picture(200, 100), "Hi")
NORM = "model.text_model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    """The tiny model, with its weights in one file."""
    shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("model[-.]*"))
    save_file(tensors_in(Path(tiny)), tmp_path / "model" / "model.safetensors")
    return tmp_path / "model"


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_stored_buffers_are_passed_over(tiny, folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.vision_model.embeddings.position_ids"] = torch.arange(3)
    save_file(tensors, folder / "model.safetensors")
    assert_same(Driver(str(folder)).alone(CONVERSATION), reference(tiny, CONVERSATION))


@pytest.mark.parametrize(
    ("name", "published", "saved"),
    [
        ("llava", r"^(?!language_model\.lm_head)", "model."),
        ("llava", r"^vision_tower\.vision_model\.", "vision_tower."),
        ("qwen2", r"^visual\.", "model.visual."),
        ("qwen2.5", r"^visual\.", "model.visual."),
    ],
    ids=["llava by 5.4 and 5.5", "llava by 5.6", "qwen2 by 5.4 and 5.5", "qwen2.5 by 5.4 and 5.5"],
)
def test_tensors_load_under_the_names_that_transformers_saves(
    models, tmp_path, name, published, saved
):
    model, folder = models(name), tmp_path / "model"
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model[-.]*"))
    tensors = {re.sub(published, saved, key): x for key, x in tensors_in(Path(model)).items()}
    save_file(tensors, folder / "model.safetensors")
    assert_same(Driver(str(folder)).alone(CONVERSATION), reference(model, CONVERSATION))


def test_the_geometry_of_the_largest_smolvlm2_matches(tmp_path):
    """Its tower has heads of 72, and its tile is not a whole number of patches."""
    spec = smolvlm(
        Text(96, 160, 2, 4, 2, 512), Vision(144, 208, 2, 2), tile=90, patch=14, shuffle=3
    )
    model = RandomCheckpoint(tmp_path, spec).save()
    assert_same(Driver(model).alone(CONVERSATION), reference(model, CONVERSATION))


def test_tied_embeddings_match(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["lm_head.weight"]
    save_file(tensors, folder / "model.safetensors")
    edit_config(folder, tie_word_embeddings=True)
    assert_same(Driver(str(folder)).alone(CONVERSATION), reference(str(folder), CONVERSATION))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.pop(NORM), f"has no tensor {NORM}"),
        (lambda tensors: tensors.update({NORM: torch.ones(3)}), r"shape \(3,\).*implies \(96,\)"),
        (lambda tensors: tensors.update(stray=torch.ones(3)), "does not use, such as stray"),
    ],
)
def test_loading_is_strict(folder, change, cause):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ModelError, match=cause):
        Driver(str(folder))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda x: (x / "config.json").unlink(), "no config.json"),
        (lambda x: (x / "config.json").write_text("{"), "config.json is damaged"),
        (lambda x: (x / "config.json").rename(x / "adapter_config.json"), "is a LoRA adapter"),
        (lambda x: (x / "model.safetensors").unlink(), "only safetensors"),
        (lambda x: (x / "model.safetensors").write_bytes(b"cut off"), "damaged"),
        (lambda x: (x / "chat_template.jinja").unlink(), "no chat template"),
        (lambda x: (x / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
    ],
)
def test_a_model_that_cannot_be_served_is_refused_with_its_cause(folder, damage, cause):
    damage(folder)
    with pytest.raises(ModelError, match=cause):
        Driver(str(folder))


@pytest.mark.parametrize("option", [{"device": "cuda:99"}, {"dtype": "int4"}, {"kernels": "x"}])
def test_an_unknown_option_lists_the_known_ones(tiny, option):
    with pytest.raises(ModelError, match="choose from auto"):
        Driver(tiny, **option)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("smolvlm", {"quantize": "int4"}, "choose from int8, fp8"),
        ("smolvlm", {"quantize": "fp8"}, "cpu cannot quantize to fp8, which needs a GPU"),
        ("smolvlm", {"quantize": "fp8", "kernels": "reference"}, "needs the dtype bfloat16"),
        ("awq", {"quantize": "int8", "kernels": "reference"}, "quantised already"),
    ],
)
def test_a_quantization_that_cannot_be_had_is_refused(models, name, options, cause):
    with pytest.raises(ModelError, match=cause):
        Driver(models(name), **options)


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5"])
def test_int8_changes_the_answer_a_little(models, name):
    kernels = "cpu" if CpuKernels.quantizations else "reference"
    driver = Driver(models(name), quantize="int8", kernels=kernels)
    first = driver.alone(CONVERSATION).logprobs[0]
    exact = reference(models(name), CONVERSATION).logprobs[0]
    assert 1e-3 < max(abs(a - b) for a, b in zip(first, exact, strict=True)) < 0.15
    assert driver.engine.runtime.precision == "float32+int8"


def test_an_engine_does_not_start_on_kernels_that_compute_wrongly(tiny):
    class Wrong(Kernels):
        def gated_silu(self, gate_up):
            return super().gated_silu(gate_up) * 1.01

    with pytest.raises(KernelMismatchError, match="gated_silu"):
        Driver(tiny, runtime={"kernels": Wrong()})
