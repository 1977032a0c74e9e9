"""Faults that published checkpoints have."""

import json

JOINS_STRINGS = "{% for turn in messages %}{{ turn.role + ': ' + turn.content }}{% endfor %}"


def remove_vocabulary(folder):
    """What remains of a Qwen checkpoint that is copied without its large tokenizer files."""
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    settings = {"added_tokens_decoder": {token.pop("id"): token for token in added}}
    settings["tokenizer_class"] = "Qwen2Tokenizer"
    edit(folder / "tokenizer_config.json", lambda stored: stored.update(settings))
    (folder / "tokenizer.json").unlink()


def write_template(folder, template=JOINS_STRINGS):
    (folder / "chat_template.jinja").write_text(template)


def edit(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))
