"""What it costs to move prompts of 13 tiles, about 10 MB, from a preprocessor to the engine."""

import argparse
import asyncio
import time
from dataclasses import dataclass

import psutil
import uvloop

from benchmarks import instant
from lensq.protocol.answer_line import Outcome
from lensq.protocol.chat import ChatRequest
from lensq.protocol.errors import Problem
from lensq.workers.model_choice import ModelChoice
from lensq.workers.pipeline import Pipeline, Row, open_pipeline


@dataclass
class _TiledRow:
    request: ChatRequest

    async def fetch(self) -> Row:
        return Row("row", "tenant", self.request, [], bulk=True)

    async def commit(self, outcome: Outcome, page: int | None) -> None:
        if isinstance(outcome, Problem):
            raise RuntimeError(outcome.message)


async def _answer(pipeline: Pipeline, rows: int, tiles: int) -> None:
    body = {"messages": [{"role": "user", "content": "Hi"}]}
    request = ChatRequest.model_validate(body | {"chat_template_kwargs": {"tiles": tiles}})
    async with asyncio.TaskGroup() as group:
        await pipeline.feed([_TiledRow(request)] * rows, group)


def _cpu_seconds() -> tuple[float, float]:
    """Of the supervisor, and of its children together."""
    children = psutil.Process().children()
    return time.process_time(), sum(sum(child.cpu_times()[:2]) for child in children)


async def measure(rows: int, tiles: int) -> None:
    async with open_pipeline(ModelChoice(model="instant")) as pipeline:
        await _answer(pipeline, 20, tiles)
        before, started = _cpu_seconds(), time.perf_counter()
        await _answer(pipeline, rows, tiles)
        seconds, after = time.perf_counter() - started, _cpu_seconds()
    supervisor, children = (1000 * (b - a) / rows for a, b in zip(before, after, strict=True))
    print(
        f"{rows / seconds:,.0f} rows/s; CPU time for each row: {supervisor:.3f} ms in the",
        f"supervisor and {children:.3f} ms in its children",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--tiles", type=int, default=13, help="0 for prompts of text alone")
    options = parser.parse_args()
    instant.replace_children()
    uvloop.run(measure(options.rows, options.tiles))


if __name__ == "__main__":
    main()
