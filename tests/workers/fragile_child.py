"""Stands in for either child of a worker, and dies, hangs or babbles when it is told to."""

import os
import sys
import time
from pathlib import Path

from lensq.engine.request import Failure, RequestError
from lensq.infra.ipc import Parent
from lensq.infra.sandbox import SandboxParent
from lensq.workers.model_choice import Loaded
from lensq.workers.protocol import (
    PREPROCESS_REPLIES,
    AddRequest,
    LocalCheckpoint,
    PromptBuilt,
    Ready,
    Refused,
)


def obey(word):
    if word == "die":
        os._exit(1)
    if word == "hang":
        time.sleep(600)
    return word


def preprocessor():
    """A task's tenant is the word, and its prompt repeats the word."""
    parent = SandboxParent(PREPROCESS_REPLIES)
    if (mark := parent.receive().name) and not Path(mark).exists():
        Path(mark).touch()
        obey("die")  # once, while it loads
    print("noise that must not land on the socket", flush=True)
    parent.send([Ready()])
    while True:
        words = [obey(task.tenant) for task in parent.receive()]
        invalid = Refused("Not a code!", "")
        parent.send([invalid if x == "babble" else PromptBuilt(x.encode()) for x in words])


def engine():
    """A request's prompt is the word, and the code of its failure repeats the word."""
    parent = Parent()
    parent.receive()
    parent.send([LocalCheckpoint("", "", None)])
    parent.send([Loaded("cuda:0", "", "", 1, ("graphs",))])
    while True:
        for command in parent.receive():
            if isinstance(command, AddRequest):
                word = obey(command.prompt.map().read().decode())
                parent.send([Failure(command.id, RequestError(word, ""))])


if __name__ == "__main__":
    (engine if "engine_process" in sys.argv[1] else preprocessor)()
