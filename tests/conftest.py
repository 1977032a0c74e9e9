import os

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when triton is first imported

os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from benchmarks.random_checkpoint import TINY, save_random_checkpoint

    return str(save_random_checkpoint(tmp_path_factory.mktemp("tiny"), TINY))


@pytest.fixture(scope="session")
def real():
    return "HuggingFaceTB/SmolVLM-256M-Instruct"
