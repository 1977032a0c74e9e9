"""The child that runs the engine. It takes requests, and ids to cancel, and sends outcomes."""

import gc
import queue
import threading
from contextlib import suppress

import torch

from lensq.engine.checkpoint import Checkpoint
from lensq.engine.engine import Engine
from lensq.engine.request import Answer, Failure, Request, RequestError
from lensq.infra.processes import usable_cores
from lensq.workers.child import Parent
from lensq.workers.model_choice import Loaded, ModelChoice

IDLE_SECONDS = 5  # an idle engine reports this often, so that silence always means trouble

Inbox = queue.SimpleQueue[Request | str]


def main() -> None:
    parent = Parent()
    choice: ModelChoice = parent.receive()
    torch.set_num_threads(min(torch.get_num_threads(), usable_cores()))
    with parent.loading(choice.model):
        checkpoint = Checkpoint(*choice.source)
        engine = Engine(checkpoint, choice.options)
    gc.freeze()  # so that a full collection does not walk everything torch imported
    hardware = engine.hardware
    dtype = str(hardware.dtype).removeprefix("torch.")
    parent.send(
        Loaded(str(hardware.device), dtype, checkpoint.fingerprint, hardware.step_sequences)
    )
    inbox = Inbox()
    threading.Thread(target=_receive, args=(parent, inbox), daemon=True).start()
    while True:
        refused = _take_orders(engine, inbox)
        parent.send(refused or engine.step())


def _receive(parent: Parent, inbox: Inbox) -> None:
    while True:
        inbox.put(parent.receive())


def _take_orders(engine: Engine, inbox: Inbox) -> list[Answer | Failure]:
    refused: list[Answer | Failure] = []
    with suppress(queue.Empty):
        while True:
            order = inbox.get(block=not (engine.busy or refused), timeout=IDLE_SECONDS)
            if isinstance(order, str):
                engine.cancel(order)
                continue
            try:
                engine.add(order)
            except RequestError as error:
                refused.append(Failure(order.id, error.code, error.message))
    return refused


if __name__ == "__main__":
    main()
