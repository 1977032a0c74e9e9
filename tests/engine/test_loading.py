import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.random_checkpoint import TINY, save_random_checkpoint
from lensq.engine.request import ModelError
from lensq.kernels.check import KernelMismatchError
from lensq.kernels.reference import Kernels
from tests.engine.driver import Driver
from tests.samples import Picture, ask, assert_same, reference

CONVERSATION = ask(Picture(200, 100), "Hi")
NORM = "model.text_model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_sharded_weights_load(tiny, folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{n % 3}.safetensors" for n, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert_same(Driver(str(folder)).alone(CONVERSATION), reference(tiny, CONVERSATION))


def test_the_geometry_of_the_largest_smolvlm2_matches(tmp_path):
    """Its tower has heads of 72, and its tile is not a whole number of patches."""
    size = replace(TINY, tower=(144, 208, 2, 2), tile=90, patch=14, shuffle=3, model_type="smolvlm")
    model = str(save_random_checkpoint(tmp_path, size))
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
        (lambda x: (x / "model.safetensors").unlink(), "only safetensors"),
        (lambda x: (x / "model.safetensors").write_bytes(b"cut off"), "damaged"),
        (lambda x: (x / "chat_template.jinja").unlink(), "no chat template"),
        (lambda x: (x / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        (lambda x: edit_config(x, model_type="llama"), "architecture llama.*idefics3, smolvlm"),
        (lambda x: edit_config(x, quantization_config={"quant_method": "gptq"}), "with gptq"),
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


def test_an_engine_does_not_start_on_kernels_that_compute_wrongly(tiny):
    class Wrong(Kernels):
        def gated_silu(self, gate_up):
            return super().gated_silu(gate_up) * 1.01

    with pytest.raises(KernelMismatchError, match="gated_silu"):
        Driver(tiny, hardware={"kernels": Wrong()})
