"""Time transformers and the bare engine. For both, images are prepared before the clock starts."""

import time
from typing import Any

from benchmarks.peer import Peer
from benchmarks.workloads import TOKENS, Timing, Workload
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.engine import Engine
from lensq.engine.options import EngineOptions
from lensq.engine.prompter import Prompter
from lensq.engine.request import Answer, Prompt, Request, Sampling

PEER_BATCH = 32


def start_engine(checkpoint: Checkpoint, **options: Any) -> tuple[Engine, Prompter]:
    return Engine(checkpoint, EngineOptions(**options)), Prompter(checkpoint)


def time_peer(peer: Peer, workload: Workload, jpegs: list[bytes]) -> Timing:
    seconds, prompt_tokens, answer_tokens = 0.0, 0, 0
    for first in range(0, len(jpegs), PEER_BATCH):
        inputs = peer.inputs([workload.conversation(x) for x in jpegs[first : first + PEER_BATCH]])
        started = time.perf_counter()
        sequences = peer.generate(inputs, TOKENS).sequences.cpu()
        seconds += time.perf_counter() - started
        prompt_tokens += int(inputs["attention_mask"].sum())
        answer_tokens += sequences.numel() - inputs["input_ids"].numel()
    return Timing(len(jpegs), seconds, prompt_tokens, answer_tokens)


def time_engine(
    engine: Engine, prompter: Prompter, workload: Workload, jpegs: list[bytes]
) -> Timing:
    prompts = [prompter.build(workload.conversation(jpeg)) for jpeg in jpegs]
    started = time.perf_counter()
    answers = answer_all(engine, prompts, Sampling(max_tokens=TOKENS, ignore_eos=True))
    return Timing(
        jobs=len(answers),
        seconds=time.perf_counter() - started,
        prompt_tokens=sum(len(answer.prompt_token_ids) for answer in answers),
        answer_tokens=sum(len(answer.token_ids) for answer in answers),
    )


def answer_all(engine: Engine, prompts: list[Prompt], sampling: Sampling) -> list[Answer]:
    for n, prompt in enumerate(prompts):
        engine.add(Request(str(n), prompt, sampling))
    answers = []
    while engine.busy:
        for outcome in engine.step():
            if not isinstance(outcome, Answer):
                raise RuntimeError(outcome.message)
            answers.append(outcome)
    return sorted(answers, key=lambda answer: int(answer.id))
