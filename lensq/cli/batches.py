"""The work of `lensq batches`. Functions that follow a batch return whether all went well."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

from lensq.cli.config import CommandError
from lensq.cli.progress import Progress, StatusLine, duration, say
from lensq.client import Batch, Client
from lensq.data.sinks.columns import Columns
from lensq.data.sinks.jsonl import JsonlSink
from lensq.protocol.batch import OUTPUT_KINDS, BatchObject, RequestCounts
from lensq.protocol.result_line import ResultLine
from lensq.run.output import OutputFile

HEADINGS = ("ID", "STARTED", "STATUS", "DONE", "FAILED", "NAME")
WAITING = "waiting for a worker"


def find(client: Client, batch_id: str | None) -> Batch:
    if batch_id is not None:
        return client.batch(batch_id)
    if not (newest := next(client.batches(), None)):
        raise CommandError(f"{client.url} has no batches; start one with `lensq run --url`")
    say(f"The newest batch is {newest.id}")
    return newest


def show_list(client: Client, limit: int, as_json: bool) -> None:
    states = [batch.state for batch in islice(client.batches(), limit)]
    if as_json:
        sys.stdout.writelines(f"{x.model_dump_json(ensure_ascii=True)}\n" for x in states)
    elif not states:
        say(f"{client.url} has no batches")
    else:
        rows = [HEADINGS, *map(_cells, states)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for row in rows:
            print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def watch(batch: Batch) -> bool:
    with StatusLine(lambda: _describe(batch.state)) as status:
        for _ in batch.progress():
            status.update()
    return _report(batch.state)


def write_results(
    batch: Batch, path: Path | None, overwrite: bool, failed_only: bool, wait: bool
) -> bool:
    """Lines wait on disk for a spreadsheet, whose columns are known only once all are seen."""
    output_kinds = OUTPUT_KINDS[1:] if failed_only else OUTPUT_KINDS
    output = path and OutputFile(path, f"{batch.id} {output_kinds}", overwrite, say)
    if output:
        output.check(None)
    with (
        tempfile.TemporaryFile() as spool,
        StatusLine(lambda: _describe(batch.state), quiet=path is None) as status,
    ):
        results = batch.lines(output_kinds, wait, lambda _: status.update())
        columns, progress = Columns(), Progress(quiet=True)
        if output and output.format.needs_columns:
            for result in results:
                columns.add(result.as_answer())
                spool.write(result.model_dump_json().encode() + b"\n")
            spool.seek(0)
            results = map(ResultLine.model_validate_json, spool)
        stdout = JsonlSink(sys.stdout.buffer, columns)
        with output.open(columns) if output else closing(stdout) as sink:
            for line in map(ResultLine.as_answer, results):
                sink.write(line)
                progress.count(line, resumed=False)
    progress.warn()
    return _report(batch.state)


def _report(state: BatchObject) -> bool:
    say(_describe(state)[2])
    for note in state.errors.data if state.errors else ():
        say(_plain(note.message))
    if state.ended and state.request_counts.failed:
        say(f"`lensq batches results {state.id} --failed` says why")
        say(f"`lensq batches retry {state.id}` runs them again")
    spoilt = state.request_counts.failed or state.errors
    return not spoilt and state.status not in ("cancelled", "expired")


def _status_of(state: BatchObject) -> str:
    if state.status == "in_progress":
        return WAITING if state.workers == 0 else "running"
    return "reading its input" if state.status == "validating" else state.status


def _describe(state: BatchObject) -> tuple[int, int, str]:
    counts = state.request_counts
    return counts.completed + counts.failed, counts.total, ", ".join(_facts(state))


def _facts(state: BatchObject) -> Iterator[str]:
    counts = state.request_counts
    yield f"{_status_of(state).capitalize()}: {_done(counts)} rows"
    if counts.failed:
        yield f"{counts.failed:,} failed"
    if counts.cut_off:
        yield f"{counts.cut_off:,} cut off"
    if state.rows_per_second and state.seconds_left is not None and state.workers != 0:
        yield f"{state.rows_per_second:g} rows/s, {duration(state.seconds_left)} left"


def _cells(state: BatchObject) -> tuple[str, ...]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(state.created_at))
    name, counts = state.metadata.get("name") or state.input_url or "", state.request_counts
    name = _plain(f"retry of {name or state.retry_of}" if state.retry_of else name)
    return state.id, started, _status_of(state), _done(counts), f"{counts.failed:,}", name


def _done(counts: RequestCounts) -> str:
    return f"{counts.completed + counts.failed:,}/{counts.total:,}"


def _plain(text: str) -> str:
    """Escapes control characters, so that a file's name cannot change the terminal."""
    return text if text.isprintable() else ascii(text)
