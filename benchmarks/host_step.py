"""The host's work in a step of 256 sequences, with a GPU's settings and the model stubbed.

The stubbed device runs queued steps one after another, each in a fixed time. It is idle only while
the host has queued nothing, and that is the host time which does not overlap.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast
from unittest.mock import DEFAULT, patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import TINY
from benchmarks.workloads import SCHEMA
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.plan import Plan
from lensq.engine.engine import Engine
from lensq.engine.executor import startup
from lensq.engine.executor.runner import Runner, SampleRow
from lensq.engine.executor.runtime_config import GPU_ADMIT_SHARE, GPU_STEP_COST, RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.layers.decoder import Decoder
from lensq.engine.options import EngineOptions
from lensq.engine.request import ImageSpan, Prompt, Request, Sampling
from lensq.engine.sampling.sampler import SampledToken
from lensq.grammar.masks import Grammars

SEQUENCES, CONTROL_TOKENS = 256, 20
ROW = "{:30}" + "{:>12}" * 4


class Traffic(NamedTuple):
    image: int = 391  # tokens
    shared: int = 15
    answer: int = 64  # on average; each has from half to one and a half times as many
    sampling: Sampling = Sampling()
    stream: bool = False
    schema: bool = False


TRAFFIC = {
    "32 to 96 tokens out": Traffic(),
    "about 256 out": Traffic(answer=256),
    "2,530 in, about 600 out": Traffic(image=2530, answer=600),
    "700 shared tokens": Traffic(shared=700),
    "streamed": Traffic(stream=True),
    "a penalty, 700 shared": Traffic(shared=700, sampling=Sampling(repetition_penalty=1.05)),
    "a schema": Traffic(answer=128, schema=True),
}


class StubbedRunner(Runner):
    """Time is the host's CPU time plus its waits, so other processes disturb it little."""

    step_seconds = 0.0

    def __init__(self, decoder: Decoder, images: Any, runtime: RuntimeConfig, blocks: int) -> None:
        super().__init__(decoder, images, runtime, blocks)
        self.totals = defaultdict[str, float](float)
        self._waited = self._busy_until = self._sampled_at = 0.0
        self._logits = torch.randn(10_000, decoder.config.vocabulary)
        self._logits[:, :CONTROL_TOKENS] = -100
        self.forward = self._forward  # type: ignore[assignment]
        images.rows = lambda wanted: [
            torch.empty(sum(x.end - x.start for x in wanted), decoder.config.width)
        ]

    def submit(self, plan: Plan) -> None:
        super().submit(plan)
        self.totals["steps"] += 1
        self.totals["sequences"] += len(plan)
        self.totals["idle"] += max(0.0, self._now() - self._busy_until)
        self._busy_until = max(self._busy_until, self._now()) + self.step_seconds

    def logits(self, rows: list[SampleRow]) -> Tensor:
        self._sampled_at = self._busy_until
        return self._logits[torch.randint(len(self._logits), (len(rows),))]

    def collect(self) -> list[SampledToken | None]:
        self._waited += max(0.0, self._sampled_at - self._now())
        return super().collect()

    def _forward(self, inputs: StepInputs, *_: object) -> Tensor:
        self.totals["eager"] += 1
        return torch.empty(len(inputs.metadata.context_lengths), 1)

    def _now(self) -> float:
        return time.thread_time() + self._waited


def stubbed_engine(checkpoint: Checkpoint, drafts: bool) -> Engine:
    options = EngineOptions(
        device="cpu",
        dtype="float32",
        kernels="reference",
        kv_cache_bytes=2**32,  # never touched
        step_tokens=8192,
        step_sequences=SEQUENCES,
    )
    runtime = replace(
        RuntimeConfig.choose(options),
        capture=lambda _: lambda: None,
        overlap=True,
        admit_share=GPU_ADMIT_SHARE,
        step_cost=GPU_STEP_COST * drafts,
    )
    with patch.multiple(startup, Runner=StubbedRunner, check_graphs=DEFAULT):
        return Engine(checkpoint, options, runtime)


def requests_for(traffic: Traffic) -> Iterator[Request]:
    dice, pixels = random.Random(0), np.zeros((1, 1, 3), np.uint8)
    shared = [dice.randrange(10, 300) for _ in range(traffic.shared)]
    for n in count():
        token_ids = shared + [7] * traffic.image + shared[:12]
        span = ImageSpan(traffic.shared, traffic.image, pixels, dice.randbytes(32))
        positions = np.arange(len(token_ids), dtype=np.int32)[:, None].repeat(3, axis=1)
        length = dice.randint(traffic.answer // 2, 3 * traffic.answer // 2)
        sampling = replace(traffic.sampling, max_tokens=length)
        yield Request(
            str(n), Prompt(token_ids, (span,), positions), sampling, stream=traffic.stream
        )


def measure(engine: Engine, traffic: Traffic, steps: int, step_ms: float) -> dict[str, float]:
    """Figures for each step, once the answers' ends have spread out."""
    stub, requests, held = cast(StubbedRunner, engine.runner), requests_for(traffic), 0
    stub.step_seconds = step_ms / 1e3
    grammars, schema = Grammars(engine.vocabulary), json.dumps(SCHEMA).encode()
    for step in range(-3 * traffic.answer, steps):
        if step == 0:
            stub.totals.clear()
            started = time.thread_time()
        for _ in range(min(2 * SEQUENCES - held, 8 if step > -2 * traffic.answer else SEQUENCES)):
            engine.add(next(requests), grammars.mask(schema) if traffic.schema else None)
            held += 1
        held -= len(engine.step())
        engine.take_deltas()
    totals = {"host": time.thread_time() - started, **stub.totals}
    return {name: x / totals["steps"] for name, x in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step-ms", type=float, default=20, help="of the stubbed device")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--traffic", nargs="+", choices=TRAFFIC, default=[*TRAFFIC])
    parser.add_argument("--drafts", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    print(ROW.format("", "sequences", "host ms", "idle ms", "on a graph"))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = RandomCheckpoint(Path(folder), TINY["qwen3"])
        for name in options.traffic:
            engine = stubbed_engine(checkpoint, options.drafts)
            gc.freeze()  # as the engine process does once it has loaded
            x = measure(engine, TRAFFIC[name], options.steps, options.step_ms)
            times = (f"{1e3 * x[kind]:.2f}" for kind in ("host", "idle"))
            graphs = f"{1 - x['eager']:.0%}"
            print(ROW.format(name, f"{x['sequences']:.0f}", *times, graphs), flush=True)


if __name__ == "__main__":
    main()
