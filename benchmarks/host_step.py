"""The host's work in a step of 256 sequences, with a GPU's settings and the model stubbed.

The stubbed device runs queued steps one after another, each in a fixed time. It is idle only while
the host has queued nothing, and that is the host time which does not overlap.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from benchmarks.random_models.checkpoints import RandomCheckpoint
from benchmarks.random_models.sizes import TINY
from benchmarks.workloads import SCHEMA
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.core.plan import Plan
from lensq.engine.engine import Engine
from lensq.engine.executor.runtime_config import GPU_ADMIT_SHARE, GPU_STEP_COST, RuntimeConfig
from lensq.engine.executor.step_inputs import StepInputs
from lensq.engine.options import EngineOptions
from lensq.engine.request import ImageSpan, Prompt, Request, Sampling
from lensq.grammar.masks import Grammars

SEQUENCES = 256
ROW = "{:30}" + "{:>12}" * 5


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
    "temperature and top-p": Traffic(sampling=Sampling(temperature=1, top_p=0.9)),
    "a schema": Traffic(answer=128, schema=True),
}


class StubbedEngine:
    """Time is the host's CPU time plus its waits, so other processes disturb it little."""

    def __init__(self, checkpoint: Checkpoint, step_seconds: float, drafts: bool) -> None:
        options = EngineOptions("cpu", "float32", "reference", None, 2**32, 0, 8192, SEQUENCES)
        runtime = replace(
            RuntimeConfig.choose(options),
            capture=lambda _: self._replay,
            overlap=True,
            admit_share=GPU_ADMIT_SHARE,
            step_cost=GPU_STEP_COST * drafts,
        )
        with patch("lensq.engine.executor.startup.check_graphs"):  # these graphs compute nothing
            self.engine, self.totals = Engine(checkpoint, options, runtime), Counter[Any]()
        self._step_seconds, self._waited = step_seconds, 0.0
        self._busy_until = self._sampled_at = 0.0
        runner: Any = self.engine.runner
        table = torch.randn(10_000, self.engine.vocabulary.size)
        table[:, [*self.engine.vocabulary.end_tokens]] = -100
        runner._decoder.head = lambda x: table[torch.randint(len(table), (len(x),))]
        runner.forward, runner.images.rows = self._forward, lambda x: [self._image(x)]
        self._width = runner._decoder.config.width
        self._after(runner, "submit", self._queue)
        self._after(runner, "sample", self._mark)
        self._after(runner, "collect", self._wait, first=True)

    def now(self) -> float:
        return time.thread_time() + self._waited

    def _after(
        self, runner: Any, name: str, hook: Callable[..., None], first: bool = False
    ) -> None:
        method = getattr(runner, name)

        def hooked(*arguments: Any) -> Any:
            if first:
                hook()
            result = method(*arguments)
            if not first:
                hook(*arguments)
            return result

        setattr(runner, name, hooked)

    def _image(self, wanted: list[Any]) -> Tensor:
        return torch.empty(sum(x.end - x.start for x in wanted), self._width)

    def _forward(self, inputs: StepInputs, _: object) -> Tensor:
        return torch.empty(len(inputs.metadata.context_lengths), 1)

    def _replay(self) -> None:
        self.totals["graphs"] += 1

    def _queue(self, plan: Plan) -> None:
        self.totals.update(steps=1, sequences=len(plan))
        self.totals["idle"] += max(0.0, self.now() - self._busy_until)  # type: ignore[assignment]
        self._busy_until = max(self._busy_until, self.now()) + self._step_seconds

    def _mark(self, _: object) -> None:
        self._sampled_at = self._busy_until

    def _wait(self) -> None:
        self.totals["waits"] += 1
        self._waited += max(0.0, self._sampled_at - self.now())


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


def measure(stub: StubbedEngine, traffic: Traffic, steps: int) -> dict[str, float]:
    """Figures for each step, once the answers' ends have spread out."""
    engine, requests, held = stub.engine, requests_for(traffic), 0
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
    print(ROW.format("", "sequences", "host ms", "idle ms", "waits", "on a graph"))
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = RandomCheckpoint(Path(folder), TINY["qwen3"])
        for name in options.traffic:
            stub = StubbedEngine(checkpoint, options.step_ms / 1e3, options.drafts)
            x = measure(stub, TRAFFIC[name], options.steps)
            times = (f"{1e3 * x[kind]:.2f}" for kind in ("host", "idle"))
            counts = f"{x['waits']:.2f}", f"{x.get('graphs', 0):.0%}"
            print(ROW.format(name, f"{x['sequences']:.0f}", *times, *counts), flush=True)


if __name__ == "__main__":
    main()
