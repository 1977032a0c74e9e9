"""The things that are timed. Each runs in processes of its own, and stays up between workloads."""

import json
import os
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import cache, partial
from multiprocessing import get_context
from typing import Any

import httpx2
import psutil

from benchmarks import service
from benchmarks.workloads import Job, Timing
from examples.local_service import local_service
from lensq.infra.processes import Tethered
from lensq.infra.settings import Settings

Timer = Callable[[list[Job]], Timing]
SAMPLE_SECONDS = 0.5


class Side:
    def __init__(
        self,
        stack: ExitStack,
        starting: AbstractContextManager[Timer],
        first: list[Job],
        pauses: bool = False,
    ) -> None:
        """Start it and have it answer `first`. One that `pauses` is stopped between its turns."""
        before, started = set(psutil.Process().children()), time.perf_counter()
        self._timer = stack.enter_context(starting)
        self._timer(first)
        self.start_seconds = time.perf_counter() - started
        self._roots = set(psutil.Process().children()) - before
        self._pauses = pauses
        self.peak = self.resident()
        self._signal(psutil.Process.suspend)
        stack.callback(self._signal, psutil.Process.resume)

    def time(self, jobs: list[Job]) -> Timing:
        self._signal(psutil.Process.resume)
        with ThreadPoolExecutor(1) as pool:
            timing = pool.submit(self._timer, jobs)
            while wait([timing], SAMPLE_SECONDS).not_done:
                self.peak = max(self.peak, self.resident())
        self._signal(psutil.Process.suspend)
        return timing.result()

    def resident(self) -> int:
        """Bytes, summed over its processes. Nothing is seen of a server that was running before."""
        return sum(self._each(lambda process: process.memory_info().rss))

    def _signal(self, send: Callable[[psutil.Process], None]) -> None:
        if self._pauses:
            self._each(send)

    def _each(self, action: Callable[[psutil.Process], Any]) -> list[Any]:
        results = []
        for root in self._roots:
            for process in [root, *root.children(recursive=True)] if root.is_running() else []:
                with suppress(psutil.NoSuchProcess):
                    results.append(action(process))
        return results


@contextmanager
def in_a_process(start: Callable[..., Timer], *choice: str | None) -> Iterator[Timer]:
    """`start` runs once there. It imports what it needs itself, so that is on the clock."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield lambda jobs: pool.submit(_time, start, choice, jobs).result()


@contextmanager
def whole_service(
    timer: Callable[[httpx2.Client, str, list[Job]], Timing],
    model: str,
    dtype: str,
    quantize: str | None = None,
    env: Mapping[str, str] | None = None,
) -> Iterator[Timer]:
    options = ["--model", model, "--dtype", dtype, *(["--quantize", quantize] if quantize else [])]
    with local_service(*options, env=env) as api:
        yield partial(timer, api, model)


@contextmanager
def peer(url: str, model: str, command: str | None, low: dict[str, Any]) -> Iterator[Timer]:
    key, limits = os.environ.get("PEER_API_KEY"), httpx2.Limits(max_keepalive_connections=0)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with ExitStack() as stack:
        api = httpx2.Client(base_url=url, headers=headers, timeout=3600, limits=limits)
        stack.enter_context(api)
        if command:
            server = Tethered(shlex.split(command), stdout=2)
            stack.callback(server.stop, patience=20)
            while not _answers(api):
                if server.exit_code() is not None:
                    raise SystemExit("the peer did not start; its reason is above")
                time.sleep(service.POLL_SECONDS)
        yield partial(service.time_chats, api, model, low)


def _answers(api: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return api.get("models").is_success
    return False


def _time(start: Callable[..., Timer], choice: tuple[str | None, ...], jobs: list[Job]) -> Timing:
    return start(*choice)(jobs)


@cache
def bare_transformers(model: str, dtype: str) -> Timer:
    from benchmarks.peer import Peer
    from benchmarks.timing import time_transformers
    from lensq.engine.executor.runtime_config import RuntimeConfig
    from lensq.engine.options import EngineOptions

    runtime = RuntimeConfig.choose(EngineOptions(dtype=dtype, kernels="reference"))
    return partial(time_transformers, Peer(model, runtime.dtype, str(runtime.device)))


@cache
def bare_engine(model: str, dtype: str, quantize: str | None) -> Timer:
    from benchmarks.timing import start_engine, time_engine
    from lensq.engine.checkpoint import Checkpoint
    from lensq.grammar.masks import Grammars

    options = {"dtype": dtype, "quantize": quantize, "kv_cache_bytes": Settings().kv_cache_bytes}
    engine, input_processor = start_engine(Checkpoint(model), **options)
    grammars = Grammars(engine.vocabulary)

    def timer(jobs: list[Job]) -> Timing:
        schema = json.dumps(jobs[0].workload.schema).encode() if jobs[0].workload.schema else None
        return time_engine(
            engine, input_processor, jobs, lambda _: grammars.mask(schema) if schema else None
        )

    return timer
