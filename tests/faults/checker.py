"""Holds what callers were told against what the service says once all is quiet."""

import json
from collections import Counter, defaultdict

from tests.faults.traffic import BAD, IMAGES, ending_of
from tests.support.batch_driver import cause


def broken_promises(traffic, events, left_open):
    """`events` are the webhooks that were received, and `left_open` is what never closed."""
    history, told = traffic.history, defaultdict(set)
    for event in events:
        told[event["data"]["id"]].add((event["id"], event["type"].partition(".")[2]))
    yield from (f"{name} is left open" for name in left_open)
    for kind, accepted, check in [
        ("jobs", history.jobs, _check_job),
        ("batches", history.batches, _check_batch),
    ]:
        found = _all_of(traffic, kind)
        yield from (f"{x} was made, but never asked for" for x in found.keys() - accepted.keys())
        yield from (f"{x} was deleted, and is back" for x in found.keys() & history.deleted)
        for name in accepted.keys() - history.deleted:
            if name not in found:
                yield f"{name} is lost"
                continue
            status, allowed = found[name]["status"], {"completed", "failed"}
            if status not in allowed | ({"cancelled"} if name in history.cancelled else set()):
                yield f"{name} is {status}"
                continue
            if [kind for _, kind in told[name]] != [status]:
                yield f"{name} is {status}, and its webhooks were {told[name]}"
            yield from (f"{name} {fault}" for fault in check(traffic, found[name]))


def _all_of(traffic, kind):
    found, after = {}, {}
    while True:
        page = traffic.call("GET", f"/v1/{kind}", params={"limit": 100} | after).json()
        found |= {item["id"]: item for item in page["data"]}
        if not page["has_more"]:
            return found
        after = {"after": page["last_id"]}


def _check_job(traffic, job):
    if any(ending != ending_of(job) for ending in traffic.history.seen[job["id"]]):
        yield "has changed since it was seen"
    number = traffic.history.jobs[job["id"]]
    if job["status"] != "cancelled" and not _is_right(number, job["result"], job["error"]):
        yield "has another's result"


def _check_batch(traffic, batch):
    texts = (
        traffic.call("GET", f"/v1/batches/{batch['id']}/{x}").text for x in ("output", "errors")
    )
    output, errors = ([*map(json.loads, text.splitlines())] for text in texts)
    counts, rows = batch["request_counts"], traffic.history.batches[batch["id"]]
    if batch["status"] == "cancelled" and not batch["in_progress_at"]:
        rows = 0
    if Counter(line["custom_id"] for line in output + errors) != Counter(map(str, range(rows))):
        yield "has rows with no result, or with several"
    if (counts["total"], counts["completed"], counts["failed"]) != (rows, len(output), len(errors)):
        yield "has counts that differ from its files"
    if output[: len(seen := traffic.history.seen[batch["id"]])] != seen:
        yield "has changed since it was seen"
    results = [(line, line["response"]["body"], None) for line in output]
    results += [(line, None, cause(line)) for line in errors]
    for line, result, error in results:
        is_cancelled = batch["status"] == "cancelled" and error and "cancel" in error["code"]
        if not (is_cancelled or _is_right(int(line["custom_id"]), result, error)):
            yield f"has a wrong result on line {line['line']}: {error}"


def _is_right(number, result, error):
    if number % BAD == 0:
        return error is not None and error["code"] == "unsupported_image"
    if error:  # a row cannot be told from one that crashes its child, if that is killed twice
        return "crashed" in error["message"]
    return result["choices"][0]["message"]["content"].startswith(f"{number % len(IMAGES) + 1}x1 ")
