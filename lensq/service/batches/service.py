"""What callers can do with a batch. Tasks do the rest: see `planning` and `advancing`."""

import heapq
import time
from collections.abc import Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from lensq.data.grants import Grants
from lensq.data.sources.formats import is_table
from lensq.grammar.trial import try_schema
from lensq.infra.redis.client import redis_may_fail
from lensq.infra.s3 import S3Path
from lensq.protocol.batch import (
    OUTPUT_KINDS,
    BatchObject,
    CreateBatchRequest,
    OutputKind,
    seconds_in,
)
from lensq.protocol.errors import JobError
from lensq.protocol.recipe import Recipe
from lensq.protocol.row import BatchRow
from lensq.service.batches.chunks import Chunk, ChunkKey
from lensq.service.batches.idempotency import Call, batch_id_for
from lensq.service.batches.outputs import check_output
from lensq.service.batches.records import (
    BATCH_ID,
    ENDED,
    OPEN,
    BatchFinalRecord,
    BatchHeader,
    BatchInputSpec,
    BatchRecords,
    LedgerEntry,
    OutputFolder,
    StopRequest,
)
from lensq.service.batches.views import view_of_ended, view_of_open
from lensq.service.jobs import skipping_unreadable
from lensq.service.records import full_id_of, full_ids_in
from lensq.service.services import Services

USES = "batches/of"  # under each file, the batches that have read it


class BatchService:
    """Methods raise `JobError` for the caller's mistakes and `StoreError` for the store's."""

    def __init__(self, services: Services) -> None:
        self._services, self._store = services, services.store

    def submit(self, tenant: str, order: CreateBatchRequest, call: Call) -> BatchObject:
        services, recipe, output = self._services, order.recipe, None
        if order.input_url and not (recipe or is_table(order.input_url)):
            raise JobError("invalid_request", "an input_url that is not a .jsonl needs a recipe")
        grants = Grants(services.settings, tenant)
        if order.input_file_id is not None:
            services.files.get(tenant, order.input_file_id)
        elif not grants.cover(path := S3Path.parse(order.input_url or "")):
            raise JobError("s3_forbidden", f"{path} is outside this tenant's S3 prefixes")
        webhook_url = order.webhook_url or (recipe.webhook_url if recipe else None)
        services.webhooks.check(tenant, webhook_url)
        if recipe:
            services.served(recipe.model)
            try_schema(recipe)
            if recipe.output:
                output = _output_for(order, recipe.output)
                check_output(grants, output)
        expiry = order.output_expires_after
        return self.open(
            tenant,
            call,
            BatchInputSpec(recipe=recipe),
            **order.model_dump(include={"input_file_id", "input_url", "completion_window"}),
            metadata=dict(sorted((order.metadata or {}).items())),
            webhook_url=webhook_url,
            output=output,
            keep_seconds=expiry.seconds if expiry else services.settings.bulk_retention_seconds,
        )

    def retry(self, tenant: str, batch_id: str, call: Call) -> BatchObject:
        """A new batch of the rows in this one's error file."""
        final = self._find(tenant, batch_id)
        if not isinstance(final, BatchFinalRecord):
            raise JobError("batch_not_ended", "the batch is still running; wait, or cancel it")
        if not (final.entry and final.entry.tally.failed):
            raise JobError("no_failed_rows", "the batch has no failed rows")
        for file_id in filter(None, [final.header.file_id("errors"), final.header.input_file_id]):
            try:
                self._services.files.get(tenant, file_id)
            except JobError:
                raise JobError(
                    "file_not_found", f"a retry needs {file_id}, which is gone"
                ) from None
        same = final.header.model_dump(exclude={"id", "tenant", "created_at", "deadline"})
        if (output := same["output"]) and output["whole"]:  # its files would replace the first's
            same["output"] = None
        return self.open(tenant, call, BatchInputSpec(), **same | {"retry_of": batch_id})

    def open(self, tenant: str, call: Call, source: BatchInputSpec, **fields: Any) -> BatchObject:
        """`fields` are those of a `BatchHeader`, and have been checked."""
        blank = BatchHeader(id="", tenant=tenant, created_at=0, deadline=0, **fields)
        body = blank.model_dump_json() + source.model_dump_json()
        batch_id, now = batch_id_for(self._store, tenant, call, body), time.time()
        deadline = now + seconds_in(blank.completion_window)
        records = BatchRecords(self._store, full_id_of(tenant, batch_id))
        if not (final := records.final()):
            is_dropped = blank.output and (blank.output.watch or blank.output.stamp)
            if not (is_dropped or records.state()):  # a bucket cannot be told to wait
                self._require_room(tenant)
            if blank.input_file_id:
                self._store.put(f"{_uses_of(tenant, blank.input_file_id)}/{batch_id}", b"")
            times = {"id": batch_id, "created_at": int(now), "deadline": deadline}
            records.open(blank.model_copy(update=times), source)
            self._wake(records)
        elif final.status == "deleted":
            raise JobError("idempotency_conflict", "the batch that this call made was deleted")
        return self.get(tenant, batch_id)

    def get(self, tenant: str, batch_id: str) -> BatchObject:
        return self.view(self._find(tenant, batch_id))

    def list(self, tenant: str, after: str = "") -> Iterator[BatchObject]:
        """Newest first."""
        folders = (f"{OPEN}/{tenant}", f"{ENDED}/{tenant}")
        listings = (full_ids_in(self._store, x, BATCH_ID, f"{x}/{after}") for x in folders)
        for full_id, _ in groupby(heapq.merge(*listings), key=itemgetter(0)):
            with skipping_unreadable(full_id):
                if found := self._state(full_id):
                    yield self.view(found)

    def rows(
        self,
        tenant: str,
        batch_id: str,
        output_kind: OutputKind,
        after: int,
        most: int | None = None,
    ) -> tuple[Iterator[bytes], int]:
        """The lines finished since the cursor `after`, and the next cursor."""
        found = self._find(tenant, batch_id)
        header, entry = self._progress_of(found)
        parts = range(after, max(after, entry.parts[output_kind] if entry else 0))[:most]
        if parts and isinstance(found, BatchFinalRecord):
            self._services.files.get(tenant, header.file_id(output_kind))
        return self._services.files.parts(tenant, header.file_id(output_kind), parts), parts.stop

    def row(
        self, tenant: str, batch_id: str, chunk: int, line: int
    ) -> tuple[BatchRow, Recipe | None]:
        """The row that a result line names."""
        header, entry = self._progress_of(self._find(tenant, batch_id))
        found = entry and Chunk.load(
            self._store, ChunkKey(header.full_id, entry.plan.name, chunk), 0
        )
        if isinstance(found, Chunk) and (rows := [x for x in found.rows if x.line == line]):
            return rows[0], found.recipe
        raise JobError("row_not_found", "there is no such row, or its input file was deleted")

    def cancel(self, tenant: str, batch_id: str) -> BatchObject:
        """A batch that has ended stays as it is."""
        if isinstance(found := self._find(tenant, batch_id), BatchHeader):
            records = BatchRecords(self._store, found.full_id)
            records.ask_to_stop(StopRequest(status="cancelled", at=time.time()))
            self._wake(records)
        return self.get(tenant, batch_id)

    def notify_again(self, tenant: str, batch_id: str) -> BatchObject:
        self._find(tenant, batch_id)
        self._services.webhooks.send_again(full_id_of(tenant, batch_id))
        return self.get(tenant, batch_id)

    def delete(self, tenant: str, batch_id: str) -> None:
        """Remove its rows and its two files. A tombstone keeps a late task from final record it."""
        found = self._find(tenant, batch_id)
        kept = {"id", "tenant", "created_at", "deadline", "completion_window", "keep_seconds"}
        full = found if isinstance(found, BatchHeader) else found.header
        header = BatchHeader(**full.model_dump(include=kept))
        records = BatchRecords(self._store, header.full_id)
        records.open(header, BatchInputSpec())  # so that recovery finishes a delete that is cut off
        records.end(BatchFinalRecord(header=header, status="deleted", at=time.time()))
        self.erase(header)

    def delete_file(self, tenant: str, file_id: str) -> None:
        """With the copies of its rows that ended batches hold. An open one drops its at its end."""
        uses = _uses_of(tenant, file_id)

        def drop_copies() -> None:
            for entry in self._store.list(uses):
                records = BatchRecords(
                    self._store, full_id_of(tenant, entry.key.rpartition("/")[2])
                )
                if records.final():
                    records.clear_plans()

        drop_copies()  # first, so that a delete which is cut off can be sent again
        self._services.files.delete(tenant, file_id)
        drop_copies()  # of a batch that ended meanwhile
        self._store.clear(uses)

    def tidy(self, final: BatchFinalRecord) -> None:
        """Of an ended batch's work, keep the ledger, and its rows while their input file exists.

        The ledger stays so that a slow task cannot write it anew.
        """
        header, records = final.header, BatchRecords(self._store, final.header.full_id)
        file_id = header.input_file_id
        stored = file_id and self._services.files.stored(full_id_of(header.tenant, file_id))
        is_gone = file_id and not (stored and stored.file)
        plan = final.entry.plan.name if final.entry and not is_gone else None
        if plan:
            self._store.clear(f"{records.folder}/{plan}/pieces")
        records.clear_plans(but=plan)

    def erase(self, header: BatchHeader) -> None:
        """All but the final record."""
        records = BatchRecords(self._store, header.full_id)
        if entry := records.progress():
            with redis_may_fail():
                self._services.fleet.forget_batch(header.full_id)
                for number in entry.running:
                    self._services.queue.remove(
                        ChunkKey(header.full_id, entry.plan.name, number).full_id
                    )
        self._services.webhooks.forget(header.full_id)
        for output_kind in OUTPUT_KINDS:
            self._services.files.delete(header.tenant, header.file_id(output_kind))
        self._store.clear(records.folder)
        self._store.delete(records.open_key)

    def view(self, found: BatchHeader | BatchFinalRecord) -> BatchObject:
        if isinstance(found, BatchFinalRecord):
            header, batch = found.header, view_of_ended(found)
        else:
            records = BatchRecords(self._store, found.full_id)
            header, batch = found, view_of_open(found, records.progress(), records.stop())
            with redis_may_fail():
                batch.workers = self._services.fleet.workers(batch.model) if batch.model else None
        batch.webhook = self._services.webhooks.view(
            header.full_id, header.webhook_url, batch.ended
        )
        return batch

    def _find(self, tenant: str, batch_id: str) -> BatchHeader | BatchFinalRecord:
        found = self._state(full_id_of(tenant, batch_id)) if BATCH_ID.fullmatch(batch_id) else None
        if found is None:
            raise JobError("batch_not_found", "there is no such batch")
        return found

    def _state(self, full_id: str) -> BatchHeader | BatchFinalRecord | None:
        found = BatchRecords(self._store, full_id).state()
        return None if isinstance(found, BatchFinalRecord) and found.status == "deleted" else found

    def _progress_of(
        self, found: BatchHeader | BatchFinalRecord
    ) -> tuple[BatchHeader, LedgerEntry | None]:
        if isinstance(found, BatchFinalRecord):
            return found.header, found.entry
        return found, BatchRecords(self._store, found.full_id).progress()

    def _require_room(self, tenant: str) -> None:
        most = self._services.settings.max_open_batches
        if any(islice(full_ids_in(self._store, f"{OPEN}/{tenant}", BATCH_ID), most - 1, None)):
            raise JobError("too_many_open", f"a tenant may have {most:,} unfinished batches")

    def _wake(self, records: BatchRecords) -> None:
        with redis_may_fail():
            self._services.task_queue.schedule(records.task("advance"))


def _uses_of(tenant: str, file_id: str) -> str:
    return f"{USES}/{full_id_of(tenant, file_id)}"


def _output_for(order: CreateBatchRequest, output: str) -> OutputFolder:
    if not order.input_url:
        raise JobError("invalid_request", "recipe.output needs an input_url", "recipe.output")
    path, folder = S3Path.parse(order.input_url), str(S3Path.parse(output) / "")
    if is_table(path.key):
        return OutputFolder(inputs=str(path.folders()[0]), folder=folder, whole=path.name)
    return OutputFolder(inputs=str(path / ""), folder=folder)
