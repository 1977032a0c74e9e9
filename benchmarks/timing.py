"""Time transformers and the bare engine. For both, images are prepared before the clock starts."""

import time
from collections.abc import Callable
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
    seconds, prompt_tokens, answer_tokens = 0.0, 0, 0
    for first in range(0, len(jpegs), PEER_BATCH):
        inputs = peer.inputs([workload.conversation(x) for x in jpegs[first : first + PEER_BATCH]])
        started = time.perf_counter()
        sequences = peer.generate(inputs, workload.tokens).sequences.cpu()
        seconds += time.perf_counter() - started
        prompt_tokens += int(inputs["attention_mask"].sum())
        answer_tokens += sequences.numel() - inputs["input_ids"].numel()
    return Timing(len(jpegs), seconds, prompt_tokens, answer_tokens)


def time_engine(
    engine: Engine, input_processor: InputProcessor, jobs: list[Job], masks: Masks = lambda _: None
) -> Timing:
    workload, prompts = (
        jobs[0].workload,
        [input_processor.build(job.conversation()) for job in jobs],
    )
    sampling = Sampling(max_tokens=workload.tokens, ignore_eos=not workload.schema)
    started = time.perf_counter()
    answers = answer_all(engine, prompts, sampling, masks)
    return Timing(
        jobs=len(answers),
        seconds=time.perf_counter() - started,
        prompt_tokens=sum(len(answer.prompt_token_ids) for answer in answers),
        answer_tokens=sum(len(answer.token_ids) for answer in answers),
    )


def answer_all(
    engine: Engine, prompts: list[Prompt], sampling: Sampling, masks: Masks = lambda _: None
) -> list[RequestOutput]:
    for n, prompt in enumerate(prompts):
        engine.add(Request(str(n), prompt, sampling), masks(n))
    answers = []
    while engine.busy:
        for outcome in engine.step():
            if not isinstance(outcome, RequestOutput):
                raise RuntimeError(outcome.error.message)
            answers.append(outcome)
    return sorted(answers, key=lambda answer: int(answer.id))
