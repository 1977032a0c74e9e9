"""A job's life. The order of writes is: open, enqueue; then result, ticket, webhook, close.

A process may die between any two. Whatever is still open is then found by recovery, and the
create-only result makes every repeat harmless.
"""

import hashlib
import heapq
import logging
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Self

from lensq.infra.agenda import Agenda
from lensq.infra.fleet import Fleet
from lensq.infra.folder_store import FolderStore
from lensq.infra.queue import Queue
from lensq.infra.redis_client import redis_may_fail
from lensq.infra.s3_store import S3Store
from lensq.infra.settings import Settings
from lensq.infra.store import Store
from lensq.jobs import records
from lensq.jobs.completion import ChatCompletion
from lensq.jobs.errors import JobError, Problem
from lensq.jobs.files import Files
from lensq.jobs.grants import is_s3
from lensq.jobs.image_sources import ImageSources
from lensq.jobs.records import JOB_ID, OPEN, RESULTS, Ending, Header, Job, Status, ticket_of
from lensq.jobs.request import ChatRequest
from lensq.jobs.webhooks import Webhooks

log = logging.getLogger(__name__)

EXPIRED = Problem(code="job_expired", message="no worker finished the job before its deadline")
# Stored digests leave these values out, so a retry that names one must hash as if it did not.
_NOT_HASHED = {"top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Jobs:
    """Methods raise `JobError` for the caller's mistakes and `StoreError` for the store's."""

    def __init__(
        self, settings: Settings, store: Store, queue: Queue, agenda: Agenda, fleet: Fleet
    ) -> None:
        self.settings, self.store, self.queue = settings, store, queue
        self.agenda, self.fleet = agenda, fleet
        self.files, self.webhooks = Files(store), Webhooks(settings, store, agenda, fleet)
        self._open_jobs: dict[str, int] = {}  # by tenant, as of its last submit

    @classmethod
    def connect(cls, settings: Settings) -> Self:
        assert settings.store
        assert settings.redis_url
        store = (
            S3Store(settings.store) if is_s3(settings.store) else FolderStore(Path(settings.store))
        )
        redis = settings.redis_url, settings.claim_seconds
        return cls(settings, store, Queue(*redis), Agenda(*redis), Fleet(settings.redis_url))

    def sources(self, tenant: str) -> ImageSources:
        return ImageSources(self.settings, tenant, self.files)

    def served(self, model: str | None) -> str:
        if found := self.settings.served(model):
            return found
        served = ", ".join(self.settings.models)
        raise JobError("model_not_found", f"that model is not served; try {served}", "model")

    def submit(self, tenant: str, request: ChatRequest, idempotency_key: str | None = None) -> Job:
        model = self.served(request.model)
        self.sources(tenant).check(request)
        self.webhooks.check(tenant, request.webhook_url)
        metadata = dict(sorted(request.metadata.items()))
        canonical = request.model_copy(update={"metadata": metadata})
        hashed = body = canonical.model_dump_json(exclude_defaults=True).encode()
        if left_out := {name for name, x in _NOT_HASHED.items() if getattr(request, name) == x}:
            hashed = canonical.model_dump_json(exclude_defaults=True, exclude=left_out).encode()
        seed = f"{tenant}/{idempotency_key or secrets.token_hex(16)}"
        now = time.time()
        header = Header(
            id=f"job_{hashlib.sha256(seed.encode()).hexdigest()[:32]}",
            tenant=tenant,
            model=model,
            created_at=int(now),
            deadline=now + self.settings.deadline_seconds,
            digest=hashlib.sha256(hashed).hexdigest(),
            metadata=metadata,
            webhook_url=request.webhook_url,
        )
        if not (idempotency_key and self._state(header.ticket)):
            self._require_room(tenant)
            self.store.create(f"{OPEN}/{header.ticket}", records.write_open(header, body))
        if idempotency_key:
            return self._resolve_retry(header)
        self._enqueue(header)
        return self._view(header, "queued")

    def get(self, tenant: str, job_id: str) -> Job:
        return self._view_of(self._find(tenant, job_id))

    def list(self, tenant: str, after: str = "") -> Iterator[Job]:
        """A tenant's jobs in order of id. Open ones are listed first, so none slips between."""
        folders = (f"{OPEN}/{tenant}", f"{RESULTS}/{tenant}")
        listings = (records.tickets_in(self.store, x, JOB_ID, f"{x}/{after}") for x in folders)
        for ticket, _ in groupby(heapq.merge(*listings), key=itemgetter(0)):
            with skipping_unreadable(ticket):
                found = self._state(ticket)
                if found and not _is_deleted(found):
                    yield self._view_of(found)

    def cancel(self, tenant: str, job_id: str) -> Job:
        """A job that has ended stays as it is."""
        if isinstance(found := self._find(tenant, job_id), Header):
            self._end(Ending(header=found, status="cancelled"))
        return self.get(tenant, job_id)

    def notify_again(self, tenant: str, job_id: str) -> Job:
        self.webhooks.send_again(_header_of(self._find(tenant, job_id)).ticket)
        return self.get(tenant, job_id)

    def delete(self, tenant: str, job_id: str) -> None:
        """Remove the request and the result. A tombstone keeps a late worker from writing one."""
        header = _header_of(self._find(tenant, job_id))
        bare = header.model_copy(update={"metadata": {}, "webhook_url": None})
        tombstone = Ending(header=bare, status="deleted")
        self.store.put(f"{RESULTS}/{header.ticket}", tombstone.model_dump_json().encode())
        self._close(header.ticket, tombstone)

    def start(self, ticket: str) -> tuple[Header, ChatRequest] | None:
        """What a worker needs for a claimed ticket. None if the job has ended."""
        record = self.store.get(f"{OPEN}/{ticket}")
        if (ending := self._ending(ticket)) or record is None:
            self._close(ticket, ending)
            return None
        header = records.read_header(record)
        return None if self._expire(header) else (header, records.read_request(record))

    def commit(self, header: Header, outcome: ChatCompletion | Problem) -> None:
        if self._expire(header):
            return
        if isinstance(outcome, Problem):
            self._end(Ending(header=header, status="failed", error=outcome))
        else:
            self._end(Ending(header=header, status="completed", result=outcome))

    def resume(self, ticket: str) -> None:
        """Carry an open job on from wherever its life was cut off."""
        found = self._state(ticket)
        if isinstance(found, Header):
            self.queue.add(found.model, ticket)
        else:
            self._close(ticket, found)

    def _require_room(self, tenant: str) -> None:
        if self._open_jobs.get(tenant, 0) >= (most := self.settings.max_open_jobs):
            with redis_may_fail():
                self._open_jobs[tenant] = self.queue.open_jobs(tenant)
            if self._open_jobs[tenant] >= most:
                message = f"a tenant may have {most:,} unfinished jobs; wait, or send a batch"
                raise JobError("too_many_open", message)

    def _resolve_retry(self, header: Header) -> Job:
        """The job that holds this idempotency key, whoever wrote it."""
        found = self._state(header.ticket) or header
        if _is_deleted(found):
            raise JobError("idempotency_conflict", "the job with this Idempotency-Key was deleted")
        if _header_of(found).digest != header.digest:
            raise JobError("idempotency_conflict", "this Idempotency-Key has another request")
        if isinstance(found, Header):
            self._enqueue(found)
        return self._view_of(found)

    def _find(self, tenant: str, job_id: str) -> Header | Ending:
        found = self._state(ticket_of(tenant, job_id)) if JOB_ID.fullmatch(job_id) else None
        if found is None or _is_deleted(found):
            raise JobError("job_not_found", "there is no such job")
        return found

    def _state(self, ticket: str) -> Header | Ending | None:
        """The open record is read first: it goes only after the result is there."""
        record = self.store.get(f"{OPEN}/{ticket}", first=records.HEADER_BYTES)
        if (ending := self._ending(ticket)) or record is None:
            return ending
        header = records.read_header(record)
        return self._ending(ticket) if self._expire(header) else header

    def _ending(self, ticket: str) -> Ending | None:
        record = self.store.get(f"{RESULTS}/{ticket}")
        return None if record is None else Ending.model_validate_json(record)

    def _expire(self, header: Header) -> bool:
        if late := time.time() > header.deadline:
            self._end(Ending(header=header, status="expired", error=EXPIRED))
        return late

    def _end(self, ending: Ending) -> None:
        """The first writer wins."""
        ticket = ending.header.ticket
        won = self.store.create(f"{RESULTS}/{ticket}", ending.model_dump_json().encode())
        log.debug("%s %s", ticket, ending.status if won else "had ended already")
        self._close(ticket, ending if won else self._ending(ticket))

    def _enqueue(self, header: Header) -> None:
        with redis_may_fail():
            self._open_jobs[header.tenant] = self.queue.add(header.model, header.ticket)

    def _close(self, ticket: str, ending: Ending | None) -> None:
        with redis_may_fail():
            self.queue.remove(ticket)
        if ending and ending.status == "deleted":
            self.webhooks.forget(ticket)
        elif ending and ending.header.webhook_url:
            self.webhooks.start(ticket, ending.header.webhook_url, f"job.{ending.status}")
        self.store.delete(f"{OPEN}/{ticket}")

    def _view_of(self, found: Header | Ending) -> Job:
        if isinstance(found, Ending):
            assert found.status != "deleted"
            return self._view(found.header, found.status, found)
        with redis_may_fail():
            if self.queue.is_claimed(found.ticket):
                return self._view(found, "running")
        return self._view(found, "queued")

    def _view(self, header: Header, status: Status, ending: Ending | None = None) -> Job:
        return Job(
            **header.model_dump(include={"id", "created_at", "model", "metadata"}),
            status=status,
            result=ending.result if ending else None,
            error=ending.error if ending else None,
            webhook=self.webhooks.view(header.ticket, header.webhook_url, ending is not None),
        )


def _header_of(found: Header | Ending) -> Header:
    return found if isinstance(found, Header) else found.header


def _is_deleted(found: Header | Ending) -> bool:
    return isinstance(found, Ending) and found.status == "deleted"


@contextmanager
def skipping_unreadable(ticket: str) -> Iterator[None]:
    try:
        yield
    except ValueError:
        log.error("the record of %s is damaged, or from a newer lensq", ticket)
