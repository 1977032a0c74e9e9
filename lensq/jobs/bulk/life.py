"""What callers can do with a batch. Tasks do the rest: see `planning` and `advancing`."""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from lensq.infra.redis_client import redis_may_fail
from lensq.infra.s3 import S3Path
from lensq.jobs.bulk.chunks import Chunk, ChunkKey
from lensq.jobs.bulk.order import Order, is_jsonl, seconds_in
from lensq.jobs.bulk.outputs import check_output
from lensq.jobs.bulk.records import (
    BATCH_ID,
    ENDED,
    OPEN,
    Ending,
    Entry,
    Header,
    Output,
    Records,
    Source,
    Stop,
)
from lensq.jobs.bulk.repeats import Call, batch_id_for
from lensq.jobs.bulk.rows import BatchRow
from lensq.jobs.bulk.view import HALVES, Batch, Half
from lensq.jobs.bulk.viewing import view_of_ended, view_of_open
from lensq.jobs.errors import JobError
from lensq.jobs.grants import Grants
from lensq.jobs.life import Jobs, skipping_unreadable
from lensq.jobs.recipe import Recipe
from lensq.jobs.records import ticket_of, tickets_in
from lensq.jobs.schema_trial import try_schema

USES = "batches/of"  # under each file, the batches that have read it


class Batches:
    """Methods raise `JobError` for the caller's mistakes and `StoreError` for the store's."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._store = jobs, jobs.store

    def submit(self, tenant: str, order: Order, call: Call) -> Batch:
        jobs, recipe, output = self._jobs, order.recipe, None
        grants = Grants(jobs.settings, tenant)
        if order.input_file_id is not None:
            jobs.files.get(tenant, order.input_file_id)
        elif not grants.cover(path := S3Path.parse(order.input_url or "")):
            raise JobError("s3_forbidden", f"{path} is outside this tenant's S3 prefixes")
        webhook_url = order.webhook_url or (recipe.webhook_url if recipe else None)
        jobs.webhooks.check(tenant, webhook_url)
        if recipe:
            jobs.served(recipe.model)
            try_schema(recipe)
            if recipe.output:
                output = _output_for(order, recipe.output)
                check_output(grants, output)
        expiry = order.output_expires_after
        return self.open(
            tenant,
            call,
            Source(recipe=recipe),
            **order.model_dump(include={"input_file_id", "input_url", "completion_window"}),
            metadata=dict(sorted((order.metadata or {}).items())),
            webhook_url=webhook_url,
            output=output,
            keep_seconds=expiry.seconds if expiry else jobs.settings.bulk_retention_seconds,
        )

    def retry(self, tenant: str, batch_id: str, call: Call) -> Batch:
        """A new batch of the rows in this one's error file."""
        ending = self._find(tenant, batch_id)
        if not isinstance(ending, Ending):
            raise JobError("batch_not_ended", "the batch is still running; wait, or cancel it")
        if not (ending.entry and ending.entry.tally.failed):
            raise JobError("no_failed_rows", "the batch has no failed rows")
        for file_id in filter(None, [ending.header.file_id("errors"), ending.header.input_file_id]):
            try:
                self._jobs.files.get(tenant, file_id)
            except JobError:
                raise JobError(
                    "file_not_found", f"a retry needs {file_id}, which is gone"
                ) from None
        same = ending.header.model_dump(exclude={"id", "tenant", "created_at", "deadline"})
        if (output := same["output"]) and output["whole"]:  # its files would replace the first's
            same["output"] = None
        return self.open(tenant, call, Source(), **same | {"retry_of": batch_id})

    def open(self, tenant: str, call: Call, source: Source, **fields: Any) -> Batch:
        """`fields` are those of a `Header`, and have been checked."""
        blank = Header(id="", tenant=tenant, created_at=0, deadline=0, **fields)
        body = blank.model_dump_json() + source.model_dump_json()
        batch_id, now = batch_id_for(self._store, tenant, call, body), time.time()
        deadline = now + seconds_in(blank.completion_window)
        records = Records(self._store, ticket_of(tenant, batch_id))
        if not (ending := records.ending()):
            is_dropped = blank.output and (blank.output.watch or blank.output.stamp)
            if not (is_dropped or records.state()):  # a bucket cannot be told to wait
                self._require_room(tenant)
            if blank.input_file_id:
                self._store.put(f"{_uses_of(tenant, blank.input_file_id)}/{batch_id}", b"")
            times = {"id": batch_id, "created_at": int(now), "deadline": deadline}
            records.open(blank.model_copy(update=times), source)
            self._wake(records)
        elif ending.status == "deleted":
            raise JobError("idempotency_conflict", "the batch that this call made was deleted")
        return self.get(tenant, batch_id)

    def get(self, tenant: str, batch_id: str) -> Batch:
        return self.view(self._find(tenant, batch_id))

    def list(self, tenant: str, after: str = "") -> Iterator[Batch]:
        """Newest first."""
        folders = (f"{OPEN}/{tenant}", f"{ENDED}/{tenant}")
        listings = (tickets_in(self._store, x, BATCH_ID, f"{x}/{after}") for x in folders)
        for ticket, _ in groupby(heapq.merge(*listings), key=itemgetter(0)):
            with skipping_unreadable(ticket):
                if found := self._state(ticket):
                    yield self.view(found)

    def rows(
        self, tenant: str, batch_id: str, half: Half, after: int, most: int | None = None
    ) -> tuple[Iterator[bytes], int]:
        """The lines finished since the cursor `after`, and the next cursor."""
        found = self._find(tenant, batch_id)
        header, entry = self._progress_of(found)
        parts = range(after, max(after, entry.parts[half] if entry else 0))[:most]
        if parts and isinstance(found, Ending):
            self._jobs.files.get(tenant, header.file_id(half))
        return self._jobs.files.parts(tenant, header.file_id(half), parts), parts.stop

    def row(
        self, tenant: str, batch_id: str, chunk: int, line: int
    ) -> tuple[BatchRow, Recipe | None]:
        """The row that a result line names."""
        header, entry = self._progress_of(self._find(tenant, batch_id))
        found = entry and Chunk.load(
            self._store, ChunkKey(header.ticket, entry.plan.name, chunk), 0
        )
        if isinstance(found, Chunk) and (rows := [x for x in found.rows if x.line == line]):
            return rows[0], found.recipe
        raise JobError("row_not_found", "there is no such row, or its input file was deleted")

    def cancel(self, tenant: str, batch_id: str) -> Batch:
        """A batch that has ended stays as it is."""
        if isinstance(found := self._find(tenant, batch_id), Header):
            records = Records(self._store, found.ticket)
            records.ask_to_stop(Stop(status="cancelled", at=time.time()))
            self._wake(records)
        return self.get(tenant, batch_id)

    def notify_again(self, tenant: str, batch_id: str) -> Batch:
        self._find(tenant, batch_id)
        self._jobs.webhooks.send_again(ticket_of(tenant, batch_id))
        return self.get(tenant, batch_id)

    def delete(self, tenant: str, batch_id: str) -> None:
        """Remove its rows and its two files. A tombstone keeps a late task from ending it."""
        found = self._find(tenant, batch_id)
        kept = {"id", "tenant", "created_at", "deadline", "completion_window", "keep_seconds"}
        full = found if isinstance(found, Header) else found.header
        header = Header(**full.model_dump(include=kept))
        records = Records(self._store, header.ticket)
        records.open(header, Source())  # so that recovery finishes a delete that is cut off
        records.end(Ending(header=header, status="deleted", at=time.time()))
        self.erase(header)

    def delete_file(self, tenant: str, file_id: str) -> None:
        """With the copies of its rows that ended batches hold. An open one drops its at its end."""
        uses = _uses_of(tenant, file_id)

        def drop_copies() -> None:
            for entry in self._store.list(uses):
                records = Records(self._store, ticket_of(tenant, entry.key.rpartition("/")[2]))
                if records.ending():
                    records.clear_plans()

        drop_copies()  # first, so that a delete which is cut off can be sent again
        self._jobs.files.delete(tenant, file_id)
        drop_copies()  # of a batch that ended meanwhile
        self._store.clear(uses)

    def tidy(self, ending: Ending) -> None:
        """Of an ended batch's work, keep the ledger, and its rows while their input file exists.

        The ledger stays so that a slow task cannot write it anew.
        """
        header, records = ending.header, Records(self._store, ending.header.ticket)
        file_id = header.input_file_id
        stored = file_id and self._jobs.files.stored(ticket_of(header.tenant, file_id))
        is_gone = file_id and not (stored and stored.file)
        plan = ending.entry.plan.name if ending.entry and not is_gone else None
        if plan:
            self._store.clear(f"{records.folder}/{plan}/pieces")
        records.clear_plans(but=plan)

    def erase(self, header: Header) -> None:
        """All but the ending."""
        records = Records(self._store, header.ticket)
        if entry := records.progress():
            with redis_may_fail():
                self._jobs.fleet.forget_batch(header.ticket)
                for number in entry.running:
                    self._jobs.queue.remove(ChunkKey(header.ticket, entry.plan.name, number).ticket)
        self._jobs.webhooks.forget(header.ticket)
        for half in HALVES:
            self._jobs.files.delete(header.tenant, header.file_id(half))
        self._store.clear(records.folder)
        self._store.delete(records.open_key)

    def view(self, found: Header | Ending) -> Batch:
        if isinstance(found, Ending):
            header, batch = found.header, view_of_ended(found)
        else:
            records = Records(self._store, found.ticket)
            header, batch = found, view_of_open(found, records.progress(), records.stop())
            with redis_may_fail():
                batch.workers = self._jobs.fleet.workers(batch.model) if batch.model else None
        batch.webhook = self._jobs.webhooks.view(header.ticket, header.webhook_url, batch.ended)
        return batch

    def _find(self, tenant: str, batch_id: str) -> Header | Ending:
        found = self._state(ticket_of(tenant, batch_id)) if BATCH_ID.fullmatch(batch_id) else None
        if found is None:
            raise JobError("batch_not_found", "there is no such batch")
        return found

    def _state(self, ticket: str) -> Header | Ending | None:
        found = Records(self._store, ticket).state()
        return None if isinstance(found, Ending) and found.status == "deleted" else found

    def _progress_of(self, found: Header | Ending) -> tuple[Header, Entry | None]:
        if isinstance(found, Ending):
            return found.header, found.entry
        return found, Records(self._store, found.ticket).progress()

    def _require_room(self, tenant: str) -> None:
        most = self._jobs.settings.max_open_batches
        if any(islice(tickets_in(self._store, f"{OPEN}/{tenant}", BATCH_ID), most - 1, None)):
            raise JobError("too_many_open", f"a tenant may have {most:,} unfinished batches")

    def _wake(self, records: Records) -> None:
        with redis_may_fail():
            self._jobs.agenda.want(records.task("advance"))


def _uses_of(tenant: str, file_id: str) -> str:
    return f"{USES}/{ticket_of(tenant, file_id)}"


def _output_for(order: Order, output: str) -> Output:
    if not order.input_url:
        raise JobError("invalid_request", "recipe.output needs an input_url", "recipe.output")
    path, folder = S3Path.parse(order.input_url), str(S3Path.parse(output) / "")
    if is_jsonl(path.key):
        return Output(inputs=str(path.folders()[0]), folder=folder, whole=path.name)
    return Output(inputs=str(path / ""), folder=folder)
