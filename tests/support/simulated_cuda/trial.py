"""Start an engine on a simulated card, send it traffic, and report what happened."""

import logging
import tempfile
from contextlib import nullcontext
from functools import cache, partial
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import PUBLISHED
from benchmarks.random_models.specs import shallow
from lensq.engine.engine import Engine
from lensq.engine.executor import cuda_graphs
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.options import EngineOptions
from lensq.engine.request import ModelError, RequestError
from tests.support.simulated_cuda.card import Card
from tests.support.simulated_cuda.driver import plugged_in
from tests.support.simulated_cuda.faults import FAULTS
from tests.support.simulated_cuda.traffic import Traffic

# By size in GB: the GiB that are assumed free, the capability and the processors.
CARDS = {24: (21.6, (8, 9), 58), 48: (43.9, (8, 9), 142), 80: (78.6, (9, 0), 132)}
FOLDER = tempfile.TemporaryDirectory()


def trial(
    model,
    card=24,
    free=None,
    cut=False,
    graphs=(),
    kinds=(),
    fault=None,
    max_pixels=None,
    **options,
):
    """`cut` leaves three layers. Graphs of the sizes in `graphs` are captured, and the largest.

    `kinds` are names in `traffic.KINDS` or `traffic.LARGE_IMAGES`.
    """
    gib, *chip = CARDS[card]
    card, checkpoint = Card(int((free or gib) * 2**30), *chip), _checkpoint(model, cut)
    checkpoint.max_pixels = max_pixels
    report, log = (
        {"kv_tokens": 0, "fallbacks": [], "steps": {}, "raised": []},
        BufferingHandler(1000),
    )
    with (
        patch.object(logging.getLogger("lensq"), "handlers", [log]),
        patch.object(cuda_graphs, "SIZES", cuda_graphs.SIZES if graphs == "all" else graphs),
        plugged_in(card),
        FAULTS[fault] if fault else nullcontext(),
    ):
        try:
            engine = Engine(checkpoint, EngineOptions(device="cuda", **options))
            report["kv_tokens"] = engine.scheduler.cache.capacity
            report["fallbacks"] = engine.runtime.fallbacks
            traffic = Traffic(card, engine, InputProcessor(checkpoint))
            for kind in kinds:
                report["steps"][kind] = traffic.of_kind(kind)
        except (ModelError, RequestError, RuntimeError) as error:
            report["raised"].append(str(error))
    report["expandable_segments"] = card.expandable_segments
    report["log"] = [logging.Formatter().format(record) for record in log.buffer]
    return report


@cache
def _checkpoint(model, cut):
    """Its weights are zeros on the host that take no memory."""
    spec = shallow(PUBLISHED[model]) if cut else PUBLISHED[model]
    checkpoint = RandomCheckpoint(Path(FOLDER.name) / f"{model}-{cut}", spec, "meta")
    tensors = {name: read() for name, read in checkpoint.tensors().items()}
    reads = {
        name: partial(torch.zeros((), dtype=x.dtype).expand, x.shape) for name, x in tensors.items()
    }
    checkpoint.tensors = lambda: reads
    return checkpoint
