"""What a preparer does: build prompts, count pages and try schemas."""

import logging
import pickle
from collections.abc import Callable
from pathlib import Path

from lensq.engine.request import Prompt, RequestError
from lensq.jobs import schemas
from lensq.jobs.decoding import images
from lensq.jobs.errors import JobError
from lensq.workers.child import Parent
from lensq.workers.messages import Messages
from lensq.workers.preparers import Errand

log = logging.getLogger(__name__)

Build = Callable[..., Prompt]  # as `Prompter.build`


def serve(parent: Parent, build: Build) -> None:
    parent.greet("ready")
    while True:
        parent.send([carry_out(build, errand) for errand in parent.receive()])


def carry_out(build: Build, errand: Errand) -> bytes | int | JobError | None:
    try:
        if isinstance(errand, Path):
            return images.count_pages(errand)
        if isinstance(errand, bytes):
            schemas.check(errand)
            return None
        turns, tenant, label_list, template_kwargs = errand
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
