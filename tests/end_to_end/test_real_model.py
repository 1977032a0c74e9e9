"""The command with real weights from the hub. It is the quick tests' one check of the whole."""

import json

from examples.photos import photo_paths
from tests.support.commands import lensq


def test_a_real_model_finds_the_cat(real, tmp_path):
    cat, coffee = photo_paths()[1:3]
    question = ["--prompt", "Is there a cat in this picture?", "--label", "yes", "--label", "no"]
    options = ["--model", real, "--detail", "low", "--data-dir", tmp_path]
    code, out, err = lensq("run", cat, coffee, *question, *options)
    assert code == 0, err
    answers = {line["input"]: line["text"] for line in map(json.loads, out.splitlines())}
    assert answers == {str(cat): "yes", str(coffee): "no"}
