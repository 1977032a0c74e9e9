"""The preprocessor process: it loads the model's tokenizer and template, and then serves tasks."""

import os
import sys

from lensq.workers.preprocess.tasks import Build, serve
from lensq.workers.protocol import LocalCheckpoint


def load(local: LocalCheckpoint) -> Build:
    # transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from lensq.engine.checkpoint import Checkpoint
    from lensq.engine.inputs.trial_prompt import checked_input_processor

    checkpoint = Checkpoint(local.folder, max_pixels=local.max_pixels)
    checkpoint.name = local.name  # errors name the model as the operator did
    return checked_input_processor(checkpoint).build


if __name__ == "__main__":
    serve(load)
