"""`lensq worker` with a model that answers at once, to time and try everything around the model.

Its children are real processes, and images are really decoded. A model named `instant-0.01` takes
that many seconds for each row. An answer is the image's size, and then digits that no other has.
"""

import hashlib
import queue
import secrets
import sys
import threading
import time
from collections.abc import Iterable
from functools import cache
from typing import NoReturn

import numpy as np

from lensq.cli.roles import run_worker
from lensq.engine.request import (
    ImageFile,
    ImagePart,
    ImageSpan,
    Message,
    Prompt,
    Request,
    RequestOutput,
)
from lensq.infra.ipc import Parent
from lensq.infra.processes import python_module
from lensq.workers import child
from lensq.workers.engine_process.fingerprint import system_fingerprint
from lensq.workers.model_choice import Loaded, ModelChoice
from lensq.workers.packed_prompt import unpack_prompt
from lensq.workers.preprocess.main import serve
from lensq.workers.protocol import AddRequest, EngineCommand, LocalCheckpoint

STEP_SEQUENCES = 64


@cache
def _tiled_prompt(tiles: int) -> Prompt:
    pixels = [np.full((512, 512, 3), n, np.uint8) for n in range(tiles)]
    spans = (ImageSpan(64 * n, 64, x, bytes([n] * 32)) for n, x in enumerate(pixels))
    return Prompt([0] * (64 * tiles + 80), tuple(spans))


def _build(messages: Iterable[Message], _hint: object, /, tiles: int = 0, **_: object) -> Prompt:
    """`chat_template_kwargs={"tiles": 13}` asks for a prompt as large as SmolVLM's for a photo."""
    if tiles:
        return _tiled_prompt(tiles)
    pictures = list[ImagePart]()
    for part in (part for message in messages for part in message.parts):
        if not isinstance(part, str):
            pictures += part.pictures if isinstance(part, ImageFile) else [part]
    images = [np.asarray(picture.image) for picture in pictures]
    spans = (ImageSpan(n, 1, x, hashlib.sha256(x.data).digest()) for n, x in enumerate(images))
    return Prompt([0] * 80, tuple(spans))


def run_engine() -> NoReturn:
    def receive() -> None:
        while True:
            for command in parent.receive():
                inbox.put(command)

    parent, inbox = Parent(), queue.SimpleQueue[EngineCommand]()
    choice: ModelChoice = parent.receive()
    pause, precision = (
        float(choice.model.partition("-")[2] or 0),
        f"{choice.dtype}+{choice.quantize}",
    )
    fingerprint = system_fingerprint(choice.model, precision, choice.max_pixels)
    parent.send([LocalCheckpoint(choice.model, "", choice.max_pixels)])
    parent.send([Loaded("cpu", "none", fingerprint, STEP_SEQUENCES)])
    threading.Thread(target=receive, daemon=True).start()
    while True:
        commands = [inbox.get() for _ in range(1 if pause else max(1, inbox.qsize()))]
        if requests := [command for command in commands if isinstance(command, AddRequest)]:
            time.sleep(pause)
            parent.send([_answer(x.with_prompt(unpack_prompt(x.prompt, 1))) for x in requests])


def _answer(request: Request) -> RequestOutput:
    for span in request.prompt.spans:
        span.pixels.max()  # an encoder reads every pixel
    sizes = [f"{span.pixels.shape[1]}x{span.pixels.shape[0]}" for span in request.prompt.spans]
    text = " ".join([*sizes, secrets.token_hex(8)])
    return RequestOutput(request.id, text, "stop", request.prompt.token_ids, [0] * 16, 0, None)


def replace_children() -> None:
    """From now on, workers in this process start instant children."""
    child.command_for = lambda module: python_module("benchmarks.instant", module)


def main() -> None:
    if len(sys.argv) == 1:
        replace_children()
        run_worker(None, None, "auto")
    elif sys.argv[1].endswith("engine_process.main"):
        run_engine()
    else:
        serve(lambda _: _build)


if __name__ == "__main__":
    main()
