"""The small files of published checkpoints, one folder each under $CHECKPOINTS. None has weights.

A folder with EXPECT.txt is broken, and its refusal must hold the word in that file.
"""

import json
import os
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
import torch

from benchmarks.peer import Peer
from benchmarks.random_models.shapes import shapes_of
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.trial_prompt import checked_input_processor
from lensq.engine.layers.weights import Weights
from lensq.engine.models.family import family_of
from lensq.engine.registry import FAMILIES
from lensq.engine.request import ModelError, RequestError
from lensq.kernels.reference import Kernels
from tests.support.samples import Picture, ask, for_engine

ROOT = os.environ.get("CHECKPOINTS")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not ROOT, reason="CHECKPOINTS is not set")]

INDEX = "model.safetensors.index.json"
LANDSCAPE, PORTRAIT = Picture(640, 480), Picture(200, 600)
ODD_TEXT = "\n  Cafe\u0301 发票 😀 12345 !!! <b>\r\n\tend \n"
CONVERSATIONS = {  # under the names that prompt_ids.json has for them
    "text": ask("Hello there"),
    "image": ask(LANDSCAPE, "Describe this image."),
    "system": (("system", "You read receipts."), ("user", "Total?", LANDSCAPE)),
    "two_images": ask("First:", PORTRAIT, "and second:", LANDSCAPE, "Compare."),
    "turns": (
        ("user", LANDSCAPE, "What is it?"),
        ("assistant", "A cat."),
        ("user", PORTRAIT, "And this?"),
    ),
    "odd_text": ask(LANDSCAPE, ODD_TEXT),
}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def quantization_of(folder):
    return config_of(folder).get("quantization_config", {}).get("quant_method")


def holding(name):
    return sorted(path.parent for path in Path(ROOT).glob(f"*/{name}")) if ROOT else []


BROKEN = holding("EXPECT.txt")
UNKNOWN = [x for x in holding("config.json") if config_of(x)["model_type"] not in FAMILIES]
QUANTIZED = [x for x in holding("config.json") if quantization_of(x) not in (None, "awq")]
SERVED = [x for x in holding("config.json") if x not in BROKEN + UNKNOWN + QUANTIZED]


def each(folders):
    return pytest.mark.parametrize("folder", folders, ids=lambda x: x.name)


def start(folder):
    return checked_input_processor(Checkpoint(str(folder)))


@cache
def prompts_of(folder):
    """Token ids by conversation: lensq's, and those of the publisher's processor."""
    input_processor = start(folder)
    messages = {name: for_engine(turns) for name, turns in CONVERSATIONS.items()}
    ours = {name: input_processor.build(turns).token_ids for name, turns in messages.items()}
    if (recorded := folder / "prompt_ids.json").is_file():
        return ours, json.loads(recorded.read_text())
    peer = Peer(str(folder))
    return ours, {name: peer.prompt(turns) for name, turns in messages.items()}


def test_the_folder_holds_checkpoints_that_lensq_serves():
    assert SERVED


@pytest.mark.parametrize("conversation", CONVERSATIONS)
@each(SERVED)
def test_prompts_have_the_token_ids_of_the_publishers_processor(folder, conversation):
    ours, theirs = prompts_of(folder)
    assert ours[conversation] == theirs[conversation]


def place_of(name):
    """What is left of a tensor's name without the prefixes that versions of transformers move."""
    return re.sub(r"\b(model|language_model|vision_model)\.", "", name)


@each(SERVED)
def test_the_loader_takes_exactly_the_published_tensors(folder):
    """The names are the index's, if there is one. The shapes are those of transformers' classes."""
    checkpoint, config = Checkpoint(str(folder)), config_of(folder)
    family = family_of(checkpoint)
    shapes = shapes_of({"tie_word_embeddings": family.decoder.tied} | config)
    if index := checkpoint.read(INDEX):
        by_place = {place_of(name): shape for name, shape in shapes.items()}
        shapes = {name: by_place.get(place_of(name), ()) for name in index["weight_map"]}
    tensors = {name: lambda x=x: torch.empty(x, device="meta") for name, x in shapes.items()}
    meta = torch.device("meta")
    weights = Weights(tensors, Kernels(), meta, torch.bfloat16, checkpoint.awq_group)
    family.load(weights)
    weights.finish()


@each(BROKEN)
def test_a_broken_checkpoint_is_refused_with_its_cause(folder):
    with pytest.raises(ModelError) as refusal:
        start(folder)
    word = (folder / "EXPECT.txt").read_text().strip()
    assert word in str(refusal.value).replace(str(folder), "")


@each(UNKNOWN)
def test_another_architecture_is_refused_by_name(folder):
    cause = f"has the architecture {config_of(folder)['model_type']}; lensq supports idefics3"
    with pytest.raises(ModelError, match=cause):
        start(folder)


@each(QUANTIZED)
def test_another_quantization_is_refused_by_name(folder, tmp_path):
    """The architecture is replaced by one that lensq has, so that it is not the cause."""
    (tmp_path / "config.json").write_text(json.dumps(config_of(folder) | {"model_type": "llava"}))
    cause = f"quantised with quant_method {quantization_of(folder)}.*; lensq supports unquantised"
    with pytest.raises(ModelError, match=cause):
        start(tmp_path)


@each(holding("adapter_config.json"))
def test_an_adapter_is_refused_with_how_to_merge_it(folder):
    with pytest.raises(ModelError, match="is a LoRA adapter; merge it"):
        start(folder)


@each([x for x in holding("chat_template.json") if "thinking" in x.name])
def test_a_thinking_models_template_opens_its_reasoning(folder, tmp_path):
    """A dense model's tokenizer and configs stand in for those of the mixture of experts."""
    dense = next(x for x in SERVED if config_of(x)["model_type"] == "qwen3_vl")
    shutil.copytree(
        dense, tmp_path, ignore=shutil.ignore_patterns("chat_template*"), dirs_exist_ok=True
    )
    shutil.copy(folder / "chat_template.json", tmp_path)
    history = (("user", "One?"), ("assistant", "<think>Hmm.</think>\n\nCat."), ("user", "Two?"))
    prompt = start(tmp_path).build(for_engine(history))
    assert prompt.thinking == "begun"
    with pytest.raises(RequestError, match="always reasons"):
        start(tmp_path).build(for_engine(history), enable_thinking=False)
    assert prompt.token_ids == Peer(str(tmp_path)).prompt(for_engine(history))
    assert "Hmm" not in Checkpoint(str(tmp_path)).tokenizer.decode(prompt.token_ids)
