"""Time transformers and the bare engine. For both, images are prepared before the clock starts."""

import time
from collections.abc import Callable
from dataclasses import replace
from itertools import batched
from typing import Any

from benchmarks.peer import Peer
from benchmarks.workloads import Job, Timing, Workload
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.engine import Engine
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.options import EngineOptions
from lensq.engine.request import Prompt, Request, RequestOutput, Sampling, TokenMask

PEER_BATCH = 32

Masks = Callable[[int], TokenMask | None]  # for the job of each number


def start_engine(checkpoint: Checkpoint, **options: Any) -> tuple[Engine, InputProcessor]:
    return Engine(checkpoint, EngineOptions(**options)), InputProcessor(checkpoint)


def time_peer(peer: Peer, workload: Workload, jpegs: list[bytes]) -> Timing:
    return time_transformers(peer, workload.draw(iter(jpegs), len(jpegs)))


def time_transformers(peer: Peer, jobs: list[Job]) -> Timing:
    """A batch runs until its longest answer ends, so jobs are batched by length."""
    seconds, prompt_tokens = 0.0, 0
    for batch in batched(sorted(jobs, key=lambda job: job.tokens), PEER_BATCH):
        inputs = peer.inputs([job.conversation() for job in batch])
        started = time.perf_counter()
        peer.generate(inputs, batch[-1].tokens).sequences.cpu()
        seconds += time.perf_counter() - started
        prompt_tokens += int(inputs["attention_mask"].sum())
    return Timing(len(jobs), seconds, prompt_tokens, sum(job.tokens for job in jobs))


def time_engine(
    engine: Engine, input_processor: InputProcessor, jobs: list[Job], masks: Masks = lambda _: None
) -> Timing:
    prompts = [input_processor.build(job.conversation()) for job in jobs]
    shared = Sampling(ignore_eos=jobs[0].workload.ignore_eos, stop_on_repetition=False)
    sampling = [replace(shared, max_tokens=job.tokens) for job in jobs]
    started = time.perf_counter()
    answers = answer_all(engine, prompts, sampling, masks)
    return Timing(
        jobs=len(answers),
        seconds=time.perf_counter() - started,
        prompt_tokens=sum(len(answer.prompt_token_ids) for answer in answers),
        answer_tokens=sum(len(answer.token_ids) for answer in answers),
    )


def answer_all(
    engine: Engine,
    prompts: list[Prompt],
    sampling: Sampling | list[Sampling],
    masks: Masks = lambda _: None,
) -> list[RequestOutput]:
    own = sampling if isinstance(sampling, list) else [sampling] * len(prompts)
    requests = [Request(str(n), prompt, own[n]) for n, prompt in enumerate(prompts)]
    return finish_all(engine, requests, masks)


def finish_all(
    engine: Engine, requests: list[Request], masks: Masks = lambda _: None
) -> list[RequestOutput]:
    """Their ids are numbers, and the answers come in that order."""
    for n, request in enumerate(requests):
        engine.add(request, masks(n))
    answers = []
    while engine.busy:
        for outcome in engine.step():
            if not isinstance(outcome, RequestOutput):
                raise RuntimeError(outcome.error.message)
            answers.append(outcome)
    return sorted(answers, key=lambda answer: int(answer.id))
