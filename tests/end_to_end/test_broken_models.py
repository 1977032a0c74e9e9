"""Every command that loads a model stops at start if the model would fail each row."""

import json
import shutil

import pytest

from examples.local_service import free_port
from tests.support.broken_checkpoints import remove_vocabulary, write_template
from tests.support.commands import lensq
from tests.support.samples import Picture

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("command", "damage", "cause"),
    [
        ("run", remove_vocabulary, "vocabulary is missing"),
        ("up", write_template, "template for text only"),
        ("worker", remove_vocabulary, "vocabulary is missing"),
    ],
)
def test_a_command_refuses_a_broken_model(
    models, tmp_path, bucket, redis_url, command, damage, cause
):
    damage(model := shutil.copytree(models("qwen2"), tmp_path / "model"))
    (photo := tmp_path / "a.png").write_bytes(Picture(8, 8).png())
    deployed = {
        "LENSQ_STORE": f"s3://{bucket}/lensq",
        "LENSQ_REDIS_URL": redis_url,
        "LENSQ_MODELS": json.dumps([str(model)]),
    }
    arguments, env = {
        "run": ([photo, "--data-dir", tmp_path / "data"], {}),
        "up": (["--port", free_port(), "--data-dir", tmp_path / "data"], {}),
        "worker": ([], deployed),
    }[command]
    code, _, err = lensq(command, "--model", model, *arguments, env=env)
    assert cause in err
    assert code == 2
