"""Batches with no processes: the test plays the tasks and the worker, one call at a time."""

import io
import json
from itertools import count

from lensq.infra.settings import LOCAL_TENANT, Settings
from lensq.protocol.batch import OUTPUT_KINDS, CreateBatchRequest
from lensq.protocol.chat import ChatRequest
from lensq.protocol.completion import ChatCompletion
from lensq.protocol.errors import JobError
from lensq.service.batches.chunks import Chunk, ChunkKey, RowResult
from lensq.service.batches.idempotency import Call
from lensq.service.batches.service import BatchService
from lensq.service.services import Services
from lensq.service.tasks.runner import run_task

ANSWERS = count()


def connect(store, redis_url, **settings):
    return Services.connect(
        Settings(store=str(store), redis_url=redis_url, models=["m"], **settings)
    )


def row(name, *parts, **more):
    content = [
        {"type": "image_url", "image_url": {"url": x}}
        if "://" in x
        else {"type": "text", "text": x}
        for x in parts or ["Hi"]
    ]
    body = {"messages": [{"role": "user", "content": content}], **more}
    return {"custom_id": str(name), "method": "POST", "url": "/v1/chat/completions", "body": body}


def jsonl(rows):
    return "".join(json.dumps(x, ensure_ascii=False) + "\n" for x in rows).encode()


def answer(text=None):
    """By default, one that no other call gives."""
    message = {"content": str(next(ANSWERS)) if text is None else text}
    usage = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
    return ChatCompletion(
        id="",
        created=0,
        model="m",
        choices=[{"message": message, "finish_reason": "stop"}],
        usage=usage | {"prompt_tokens_details": {"cached_tokens": 1}},
    )


def submit(services, content, call=None, **order):
    file = services.files.upload(LOCAL_TENANT, io.BytesIO(content), "a.jsonl", "batch", 3600)
    return BatchService(services).submit(
        LOCAL_TENANT, CreateBatchRequest(input_file_id=file.id, **order), call or Call()
    )


def plan(services, full_id):
    run_task(services, "plan", full_id)


def advance(services, full_id):
    run_task(services, "advance", full_id)


def run_tasks(services):
    """Until none is due. True if any was."""
    ran = False
    while (
        tasks := services.task_queue.take("advance", 99)[0]
        + services.task_queue.take("plan", 99)[0]
    ):
        for task in tasks:
            run_task(services, task.kind, task.full_id)
            services.task_queue.finish(task, went_well=True)
        ran = True
    return ran


def claim(services, most=99):
    full_ids = services.queue.claim("m", "worker", most, 0.001, ("batches", "watched"))
    return [(full_id, Chunk.load(services.store, ChunkKey.of(full_id))) for full_id in full_ids]


def answer_row(services, chunk, row):
    """An image's answer is its bytes and the prompt."""
    if row.body:
        return RowResult(row, answer())
    try:
        sources = services.fetcher(chunk.key.batch.partition("/")[0])
        [data] = sources.fetch(row.request(chunk.recipe), row.version)
    except JobError as error:
        return RowResult(row, error.problem)
    return RowResult(row, answer(f"{data.decode()} {chunk.recipe.prompt}"))


def work(services, claimed=None):
    claimed = claimed or claim(services)
    for full_id, chunk in claimed:
        if chunk:
            chunk.commit([answer_row(services, chunk, x) for x in chunk.rows])
        services.queue.remove(full_id)
        advance(services, ChunkKey.of(full_id).batch)
    return bool(claimed)


def settle(services):
    while run_tasks(services) | work(services):
        pass


def view(services, batch):
    return BatchService(services).get(LOCAL_TENANT, batch.id)


def lines(services, batch):
    """Of its output, and of its errors."""
    found = (
        BatchService(services).rows(LOCAL_TENANT, batch.id, output_kind, 0)[0]
        for output_kind in OUTPUT_KINDS
    )
    return [[json.loads(x) for x in b"".join(parts).splitlines()] for parts in found]


def cause(line):
    return line["error"] or line["response"]["body"]["error"]


def request(text="Hi", **more):
    return ChatRequest.model_validate({"messages": [{"role": "user", "content": text}], **more})
