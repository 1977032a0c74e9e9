"""What a preprocessor does: build prompts, count pages and try schemas."""

import logging
import pickle
from collections.abc import Callable
from pathlib import Path

from lensq.engine.request import Prompt, RequestError
from lensq.grammar import schemas
from lensq.media import images
from lensq.protocol.errors import JobError
from lensq.workers.child import Parent
from lensq.workers.preprocess.messages import Messages
from lensq.workers.preprocessor_pool import PreprocessTask

log = logging.getLogger(__name__)

Build = Callable[..., Prompt]  # as `Prompter.build`


def serve(parent: Parent, build: Build) -> None:
    parent.greet("ready")
    while True:
        parent.send([carry_out(build, task) for task in parent.receive()])


def carry_out(build: Build, task: PreprocessTask) -> bytes | int | JobError | None:
    try:
        if isinstance(task, Path):
            return images.count_pages(task)
        if isinstance(task, bytes):
            schemas.check(task)
            return None
        turns, tenant, label_list, template_kwargs = task
        messages = Messages(turns, tenant)
        try:
            return pickle.dumps(build(messages, label_list, **template_kwargs), protocol=5)
        except RequestError as error:
            return messages.located(error)
    except (JobError, RequestError) as error:
        return JobError(error.code, error.message)
    except Exception as error:
        log.exception("a job could not be prepared")
        return JobError("engine_error", f"preparing the job failed: {type(error).__name__}")
