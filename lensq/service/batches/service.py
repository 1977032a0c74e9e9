"""What callers can do with a batch. Tasks do the rest: see `planning` and `advancing`."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from lensq.data.grants import Grants
from lensq.data.sinks.s3_folder import OutputFolder, check_output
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
from lensq.service.batches.records import (
    BatchFinalRecord,
    BatchHeader,
    BatchInputSpec,
    BatchRecords,
    Ledger,
    LedgerEntry,
    StopRequest,
    batch_task,
)
from lensq.service.batches.views import view_of_ended, view_of_open
from lensq.service.records import full_id_of
from lensq.service.services import Services

log = logging.getLogger(__name__)

USES = "batches/of"  # under each file, the batches that have read it


class BatchService:
    """Methods raise `JobError` for the caller's mistakes and `StoreError` for the store's."""

    def __init__(self, services: Services) -> None:
        self._services, self._store = services, services.store
        self._records = BatchRecords(services.store)

    def submit(self, tenant: str, request: CreateBatchRequest, call: Call) -> BatchObject:
        services, recipe, output = self._services, request.recipe, None
        if request.input_url and not (recipe or is_table(request.input_url)):
            raise JobError("invalid_request", "an input_url that is not a .jsonl needs a recipe")
        grants = Grants(services.settings, tenant)
        if request.input_file_id is not None:
            services.files.get(tenant, request.input_file_id)
        else:
            grants.require(request.input_url or "")
        webhook_url = request.webhook_url or (recipe.webhook_url if recipe else None)
        services.webhooks.check(tenant, webhook_url)
        if recipe:
            services.served(recipe.model)
            try_schema(recipe)
            if recipe.output:
                output = _output_for(request, recipe.output)
                check_output(grants, output)
        expiry = request.output_expires_after
        return self.open(
            tenant,
            call,
            BatchInputSpec(recipe=recipe),
            **request.model_dump(include={"input_file_id", "input_url", "completion_window"}),
            metadata=dict(sorted((request.metadata or {}).items())),
            webhook_url=webhook_url,
            output=output,
            keep_seconds=expiry.seconds if expiry else services.settings.bulk_retention_seconds,
        )

    def retry(self, tenant: str, batch_id: str, call: Call) -> BatchObject:
        """A new batch of the rows in this one's error file."""
        final = self._records.find(tenant, batch_id)
        if not isinstance(final, BatchFinalRecord):
            raise JobError("batch_not_ended", "the batch is still running; wait, or cancel it")
        if not (final.entry and final.entry.tally.failed):
            raise JobError("no_failed_rows", "the batch has no failed rows")
        for file_id in filter(None, [final.header.file_id("errors"), final.header.input_file_id]):
            try:
                self._services.files.get(tenant, file_id)
            except JobError:
                message = f"a retry needs {file_id}, which is gone"
                raise JobError("file_not_found", message) from None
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
        full_id = full_id_of(tenant, batch_id)
        if not (final := self._records.final(full_id)):
            from_upload = blank.output and blank.output.from_upload
            if not (from_upload or self._records.state(full_id)):  # a bucket cannot be told to wait
                self._require_room(tenant)
            if blank.input_file_id:
                self._store.put(f"{_uses_of(tenant, blank.input_file_id)}/{batch_id}", b"")
            times = {"id": batch_id, "created_at": int(now), "deadline": deadline}
            self._records.open(blank.model_copy(update=times), source.model_dump_json().encode())
            self._wake(full_id)
        elif final.status == "deleted":
            raise JobError("idempotency_conflict", "the batch that this call made was deleted")
        return self.get(tenant, batch_id)

    def get(self, tenant: str, batch_id: str) -> BatchObject:
        return self.view(self._records.find(tenant, batch_id))

    def list(self, tenant: str, after: str = "") -> Iterator[BatchObject]:
        """Newest first."""
        return self._records.list(tenant, after, self.view)

    def rows(
        self, tenant: str, batch_id: str, kind: OutputKind, after: int, most: int | None = None
    ) -> tuple[Iterator[bytes], int]:
        """The lines finished since the cursor `after`, and the next cursor."""
        found = self._records.find(tenant, batch_id)
        header, entry = self._progress_of(found)
        parts = range(after, max(after, entry.parts[kind] if entry else 0))[:most]
        if parts and isinstance(found, BatchFinalRecord):
            self._services.files.get(tenant, header.file_id(kind))
        return self._services.files.parts(tenant, header.file_id(kind), parts), parts.stop

    def row(
        self, tenant: str, batch_id: str, chunk: int, line: int
    ) -> tuple[BatchRow, Recipe | None]:
        """The row that a result line names."""
        header, entry = self._progress_of(self._records.find(tenant, batch_id))
        key = ChunkKey(header.full_id, entry.plan.name, chunk) if entry else None
        found = Chunk.load(self._store, key, segments=0) if key else None
        if found and (rows := [x for x in found.rows if x.line == line]):
            return rows[0], found.recipe
        raise JobError("row_not_found", "there is no such row, or its input file was deleted")

    def cancel(self, tenant: str, batch_id: str) -> BatchObject:
        """A batch that has ended stays as it is."""
        if isinstance(found := self._records.find(tenant, batch_id), BatchHeader):
            stop = StopRequest(status="cancelled", at=time.time())
            Ledger(self._store, found.full_id).ask_to_stop(stop)
            self._wake(found.full_id)
        return self.get(tenant, batch_id)

    def notify_again(self, tenant: str, batch_id: str) -> BatchObject:
        self._records.find(tenant, batch_id)
        self._services.webhooks.send_again(full_id_of(tenant, batch_id))
        return self.get(tenant, batch_id)

    def delete(self, tenant: str, batch_id: str) -> None:
        """Remove its rows and its two files. A tombstone keeps a late task from ending it again."""
        bare = {"id", "tenant", "created_at", "deadline", "completion_window", "keep_seconds"}
        found = self._records.find(tenant, batch_id)
        full = found if isinstance(found, BatchHeader) else found.header
        header = BatchHeader(**full.model_dump(include=bare))
        # Opened again, so that recovery finishes a delete that is cut off.
        self._records.open(header, BatchInputSpec().model_dump_json().encode())
        self._records.tombstone(BatchFinalRecord(header=header, status="deleted", at=time.time()))
        self.erase(header)

    def delete_file(self, tenant: str, file_id: str) -> None:
        """Also delete ended batches' copies of its rows. An open batch does so when it ends."""
        uses = _uses_of(tenant, file_id)

        def drop_copies() -> None:
            for entry in self._store.list(uses):
                full_id = full_id_of(tenant, entry.key.rpartition("/")[2])
                if self._records.final(full_id):
                    Ledger(self._store, full_id).clear_plans()

        drop_copies()  # first, so that a delete which is cut off can be sent again
        self._services.files.delete(tenant, file_id)
        drop_copies()  # of a batch that ended meanwhile
        self._store.clear(uses)

    def close(self, final: BatchFinalRecord) -> None:
        """Follow up a final record. The open record goes last, so recovery repeats the rest."""
        header = final.header
        if final.status == "deleted":
            return self.erase(header)
        if url := header.webhook_url:
            self._services.webhooks.start(header.full_id, url, f"batch.{final.status}")
        self.tidy(final)
        self._services.fleet.forget_batch(header.full_id)
        log.info("%s %s", header.full_id, final.status)
        return self._records.close(header.full_id)

    def tidy(self, final: BatchFinalRecord) -> None:
        """Delete an ended batch's segments, and its rows too if their input file is gone.

        The ledger stays so that a slow task cannot write it anew.
        """
        header, ledger = final.header, Ledger(self._store, final.header.full_id)
        file_id = header.input_file_id
        stored = file_id and self._services.files.stored(full_id_of(header.tenant, file_id))
        is_gone = file_id and not (stored and stored.file)
        plan = final.entry.plan.name if final.entry and not is_gone else None
        if plan:
            self._store.clear(f"{ledger.folder}/{plan}/pieces")
        ledger.clear_plans(but=plan)

    def erase(self, header: BatchHeader) -> None:
        """All but the final record."""
        ledger = Ledger(self._store, header.full_id)
        if entry := ledger.progress():
            with redis_may_fail():
                self._services.fleet.forget_batch(header.full_id)
                for number in entry.running:
                    key = ChunkKey(header.full_id, entry.plan.name, number)
                    self._services.queue.remove(key.full_id)
        self._services.webhooks.forget(header.full_id)
        for kind in OUTPUT_KINDS:
            self._services.files.delete(header.tenant, header.file_id(kind))
        self._store.clear(ledger.folder)
        self._records.close(header.full_id)

    def view(self, found: BatchHeader | BatchFinalRecord) -> BatchObject:
        if isinstance(found, BatchFinalRecord):
            header, batch = found.header, view_of_ended(found)
        else:
            ledger = Ledger(self._store, found.full_id)
            header, batch = found, view_of_open(found, ledger.progress(), ledger.stop())
            with redis_may_fail():
                batch.workers = self._services.fleet.workers(batch.model) if batch.model else None
        webhooks = self._services.webhooks
        batch.webhook = webhooks.view(header.full_id, header.webhook_url, batch.ended)
        return batch

    def _progress_of(
        self, found: BatchHeader | BatchFinalRecord
    ) -> tuple[BatchHeader, LedgerEntry | None]:
        if isinstance(found, BatchFinalRecord):
            return found.header, found.entry
        return found, Ledger(self._store, found.full_id).progress()

    def _require_room(self, tenant: str) -> None:
        most = self._services.settings.max_open_batches
        if any(islice(self._records.open_ids(tenant), most - 1, None)):
            raise JobError("too_many_open", f"a tenant may have {most:,} unfinished batches")

    def _wake(self, full_id: str) -> None:
        with redis_may_fail():
            self._services.task_queue.schedule(batch_task("advance", full_id))


def _uses_of(tenant: str, file_id: str) -> str:
    return f"{USES}/{full_id_of(tenant, file_id)}"


def _output_for(request: CreateBatchRequest, output: str) -> OutputFolder:
    if not request.input_url:
        raise JobError("invalid_request", "recipe.output needs an input_url", "recipe.output")
    path, folder = S3Path.parse(request.input_url), str(S3Path.parse(output) / "")
    if is_table(path.key):
        return OutputFolder(inputs=str(path.folders()[0]), folder=folder, whole=path.name)
    return OutputFolder(inputs=str(path / ""), folder=folder)
