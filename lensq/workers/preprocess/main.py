"""The preprocessor process: it loads the model's tokenizer and template, and then serves tasks."""

import logging
import os
import sys
from collections.abc import Callable
from typing import NoReturn

from lensq.engine.request import Prompt, RequestError
from lensq.infra.sandbox import SandboxParent
from lensq.media.images import count_pages
from lensq.protocol.errors import JobError
from lensq.workers.child import loading
from lensq.workers.packed_prompt import pack_prompt
from lensq.workers.preprocess.messages import Messages
from lensq.workers.protocol import (
    PREPROCESS_REPLIES,
    CountPages,
    LocalCheckpoint,
    PagesCounted,
    PreprocessReply,
    PreprocessTask,
    PromptBuilt,
    Ready,
    Refused,
)

log = logging.getLogger(__name__)

type Build = Callable[..., Prompt]  # as `InputProcessor.build`


def load(local: LocalCheckpoint) -> Build:
    # transformers imports torch if it can find it, which costs seconds and hundreds of megabytes.
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    from lensq.engine.checkpoint import Checkpoint
    from lensq.engine.inputs.trial_prompt import checked_input_processor

    checkpoint = Checkpoint(local.folder, max_pixels=local.max_pixels)
    checkpoint.name = local.name  # errors name the model as the operator did
    return checked_input_processor(checkpoint).build


def serve(load: Callable[[LocalCheckpoint], Build]) -> NoReturn:
    parent = SandboxParent(PREPROCESS_REPLIES)
    checkpoint: LocalCheckpoint = parent.receive()
    with loading(parent, checkpoint.name):
        build = load(checkpoint)
    parent.send([Ready()])
    while True:
        parent.send([_run(task, build) for task in parent.receive()])


def _run(task: PreprocessTask, build: Build) -> PreprocessReply:
    try:
        if isinstance(task, CountPages):
            return PagesCounted(count_pages(task.document))
        messages = Messages(task.turns, task.tenant)
        try:
            prompt = build(messages, task.hint, **task.template_kwargs)
        except RequestError as error:
            raise messages.located(error) from None
        return PromptBuilt(pack_prompt(prompt))
    except JobError as error:
        return Refused(error.code, error.message.encode(errors="backslashreplace").decode())
    except Exception as error:
        log.exception("a job could not be preprocessed")
        return Refused("engine_error", f"preparing the job failed: {type(error).__name__}")


if __name__ == "__main__":
    serve(load)
