import shutil
from pathlib import Path

import pytest

from benchmarks.random_models.sizes import TINY
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.inputs.trial_prompt import checked_input_processor
from lensq.engine.request import ModelError
from tests.support.broken_checkpoints import JOINS_STRINGS, edit, remove_vocabulary, write_template
from tests.support.samples import Picture, ask, for_engine


def remove_merges(folder):
    edit(folder / "tokenizer.json", lambda stored: stored["model"].update(merges=[]))


def remove_image_token(folder):
    path = folder / "tokenizer.json"
    path.write_text(path.read_text().replace("<|image_pad|>", "<|unused|>"))


def move_image_token(folder):
    edit(folder / "config.json", lambda stored: stored.update(image_token_id=77))


@pytest.fixture
def folder(models, tmp_path):
    """With no weights, since the trial needs none."""
    skipped = shutil.ignore_patterns("*.safetensors")
    return Path(shutil.copytree(models("qwen2"), tmp_path / "model", ignore=skipped))


@pytest.mark.parametrize("name", TINY)
def test_a_sound_checkpoint_of_each_family_passes(models, name):
    input_processor = checked_input_processor(Checkpoint(models(name)))
    assert input_processor.build(for_engine(ask(Picture(64, 64), "Hi"))).spans


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (remove_vocabulary, "vocabulary is missing"),
        (remove_merges, "merges are missing"),
        (remove_image_token, "no token for an image"),
        (move_image_token, "the id 5, but config.json says 77"),
        (lambda x: (x / "tokenizer.json").write_text("version https://git-lfs"), "is damaged"),
    ],
)
def test_a_broken_tokenizer_is_refused_with_its_cause_and_the_fix(folder, damage, cause):
    damage(folder)
    with pytest.raises(ModelError, match=f"the tokenizer of .*{cause}.*; copy tokenizer.json"):
        checked_input_processor(Checkpoint(str(folder)))


def test_a_tokenizer_that_cannot_be_built_without_its_file_names_it(models, tmp_path):
    skipped = shutil.ignore_patterns("*.safetensors", "tokenizer.json")
    folder = shutil.copytree(models("llava"), tmp_path / "model", ignore=skipped)
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        checked_input_processor(Checkpoint(str(folder)))


@pytest.mark.parametrize(
    "template",
    [
        JOINS_STRINGS,
        "{% for turn in messages %}{{ turn.content }}{% endfor %}",
        "{% for turn in messages %}{{ turn.content.strip() }}{% endfor %}",
        "{{ raise_exception('Only text is supported') }}",
        "<|image_pad|>",
        "{% for turn in messages %}",
    ],
    ids=["joins", "prints the list", "strips", "raises", "drops the text", "does not parse"],
)
def test_a_template_that_cannot_take_an_image_and_a_question_is_refused(folder, template):
    write_template(folder, template)
    with pytest.raises(ModelError, match=r"the chat template of .*; copy chat_template\.json"):
        checked_input_processor(Checkpoint(str(folder)))


def test_a_context_too_short_for_any_image_is_not_blamed_on_the_template(folder):
    edit(folder / "config.json", lambda stored: stored.update(max_position_embeddings=2))
    with pytest.raises(ModelError, match=r"cannot take one small image: .*context is 2"):
        checked_input_processor(Checkpoint(str(folder)))
