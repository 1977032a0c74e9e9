"""Time the whole service: JPEG files in over HTTP, through the store, Redis and a worker."""

import time

import httpx2

from benchmarks.workloads import PROMPT, TOKENS, Timing, Workload
from examples.demo import job_for, result_of


def time_service(api: httpx2.Client, workload: Workload, jpegs: list[bytes]) -> Timing:
    started = time.perf_counter()
    asked = {"max_tokens": TOKENS, "ignore_eos": True}
    bodies = (job_for(jpeg, PROMPT, workload.detail) | asked for jpeg in jpegs)
    jobs = [api.post("/v1/jobs", json=body).raise_for_status().json() for body in bodies]
    usages = [result_of(api, job)["usage"] for job in jobs]
    return Timing(
        jobs=len(usages),
        seconds=time.perf_counter() - started,
        prompt_tokens=sum(usage["prompt_tokens"] for usage in usages),
        answer_tokens=sum(usage["completion_tokens"] for usage in usages),
    )
