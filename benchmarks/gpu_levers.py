"""What each of the engine's speed-ups is worth: the same jobs with it on, and with it off."""

import time
from dataclasses import replace
from typing import Any

from benchmarks.timing import finish_all
from benchmarks.workloads import RUBRIC, WORKLOADS
from lensq.engine.checkpoint import Checkpoint
from lensq.engine.engine import Engine
from lensq.engine.executor.runtime_config import GPU_ADMIT_SHARE, RuntimeConfig
from lensq.engine.inputs.input_processor import InputProcessor
from lensq.engine.options import EngineOptions
from lensq.engine.request import Request, Sampling

OFF: dict[str, dict[str, Any]] = {
    "graphs": {"capture": None},
    "overlap": {"overlap": False},
    "grouped admission": {"admit_share": 0},
    "shared prefixes": {},  # the kernels turn these off
    "drafts": {"step_cost": 0},
}
INSTRUCTION = RUBRIC[:600]  # the random models have a token for each character
WARM_UP = 2  # jobs


def time_levers(checkpoint: Checkpoint, device: str, jpegs: list[bytes]) -> str:
    """Answers have uneven lengths. Admission matters only if there are more jobs than seats."""
    input_processor = InputProcessor(checkpoint)

    def requests(files: list[bytes], instruction: str = "") -> list[Request]:
        jobs = replace(WORKLOADS["caption"], instruction=instruction).draw(iter(files), len(files))
        return [
            Request(
                str(n),
                input_processor.build(job.conversation()),
                Sampling(max_tokens=job.tokens, ignore_eos=True, stop_on_repetition=False),
            )
            for n, job in enumerate(jobs)
        ]

    def rate(traffic: list[Request], without: str | None = None) -> tuple[float, list[list[int]]]:
        return _tokens_per_second(_engine(checkpoint, device, without), traffic)

    captions = requests(jpegs)
    on, _ = rate(captions)
    gains = {x: on / rate(captions, x)[0] for x in ("graphs", "overlap", "grouped admission")}
    few = len(jpegs) // 3 + WARM_UP
    rubrics = requests(jpegs[:few], INSTRUCTION)
    gains["shared prefixes"] = rate(rubrics)[0] / rate(rubrics, "shared prefixes")[0]
    # `ignore_eos` would turn drafts off. The answers without them then serve as predictions.
    free = [replace(x, sampling=replace(x.sampling, ignore_eos=False)) for x in captions[:few]]
    off, answers = rate(free, "drafts")
    predicted = [replace(x, prediction=(*own,)) for x, own in zip(free, answers, strict=True)]
    gains["drafts of known answers"] = rate(predicted)[0] / off
    listed = ", ".join(f"{name} {gain:.2f}" for name, gain in gains.items())
    return f"{on:.0f} tokens/s; speed with each lever over without: {listed}"


def _engine(checkpoint: Checkpoint, device: str, without: str | None) -> Engine:
    options = EngineOptions(device)
    runtime = RuntimeConfig.choose(options)
    if runtime.device.type == "cpu":  # to try this command out
        runtime = replace(
            runtime, capture=lambda run: run, overlap=True, admit_share=GPU_ADMIT_SHARE
        )
    if without == "shared prefixes":
        runtime.kernels.fall_back("grouped_attention")
    return Engine(checkpoint, options, replace(runtime, **OFF[without] if without else {}))


def _tokens_per_second(engine: Engine, requests: list[Request]) -> tuple[float, list[list[int]]]:
    """Also returns the tokens of every answer."""
    warm = finish_all(engine, requests[:WARM_UP])
    started = time.perf_counter()
    answers = finish_all(engine, requests[WARM_UP:])
    rate = sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - started)
    return rate, [answer.token_ids for answer in warm + answers]
