"""Move a batch on from wherever it is: count new results, keep the queue fed, and end it.

Only a window of its chunks is in the queue, so Redis does not grow with the batch, and other
batches get their turn. It is safe to run at any time, to run twice at once, and to cut off.
"""

import math
import time
from functools import partial

from lensq.infra.redis.fleet import OpenBatch
from lensq.infra.redis.work_queue import ClaimState
from lensq.infra.threads import for_each, map_ahead
from lensq.protocol.answer_line import AnswerLine
from lensq.protocol.batch import OUTPUT_KINDS
from lensq.protocol.errors import Problem
from lensq.protocol.file import FileObject
from lensq.protocol.result_line import CANCELLED, EXPIRED
from lensq.service.batches.batch_io import BatchIO, BatchIOFactory
from lensq.service.batches.chunks import Chunk, ChunkKey, ResultSegment, read_segment
from lensq.service.batches.ordering import CHUNK_ROWS
from lensq.service.batches.records import (
    BatchFinalRecord,
    BatchHeader,
    BatchRecords,
    Ledger,
    LedgerEntry,
    StopRequest,
    batch_task,
)
from lensq.service.batches.service import BatchService
from lensq.service.batches.views import view_of_ended
from lensq.service.services import Services

LEAST_WAITING, WAITING_SECONDS = 2, 1  # chunks that no worker has yet, and how long they last
MOST_PEEKED = 64  # claimed chunks whose segments are counted before they end
MOST_CLOSED = 64  # chunks ended without a worker in one entry
STOP_SECONDS = 3  # for workers to hand in what they have finished
MARK_SECONDS, RATE_SECONDS = 5, 120
MOST_NOTES = 10
REPORT_ROUNDS = 30  # of recovery, each of which advances every open batch

NOT_RUN = {
    "cancelled": Problem(code=CANCELLED, message="the batch was cancelled before this row ran"),
    "expired": Problem(code=EXPIRED, message="the completion window ended before this row ran"),
}


class _OvertakenError(Exception):
    """The batch has ended, and what this run was about to read is gone."""


def advance(services: Services, full_id: str, io_for: BatchIOFactory) -> None:
    records = BatchRecords(services.store)
    if isinstance(found := records.state(full_id), BatchHeader):
        try:
            _Advance(io_for(services, found)).run()
        except _OvertakenError:
            return
        found = records.final(full_id)
    if isinstance(found, BatchFinalRecord):
        BatchService(services).close(found)


class _Advance:
    def __init__(self, io: BatchIO) -> None:
        self._io, self._services, self._header = io, io.services, io.header
        self._ledger = Ledger(io.services.store, io.header.full_id)
        self._stop = self._ledger.stop() or self._stop_if_due()

    def run(self) -> None:
        if entry := self._ledger.progress() or self._ledger.entry(0):
            self._plan = entry.plan
            while later := self._ledger.entry(entry.number + 1):  # its writer was cut off
                entry = self._publish(entry, later, self._segments_of(later))
            if not entry.is_last:
                entry = self._next_entry(entry)
                self._report(entry)
        if entry.is_last if entry else self._stop:
            self._finish(entry)
        elif not entry:
            self._services.task_queue.schedule(batch_task("plan", self._header.full_id))

    def _finish(self, entry: LedgerEntry | None) -> None:
        """Write its files, and then its final record. It has no entry if it was never planned."""
        files, header, stop = self._services.files, self._header, self._ledger.stop()
        final = BatchFinalRecord(
            header=header, status="completed", at=time.time(), entry=entry, stop=stop
        )
        if entry and entry.plan.error:
            final.status = "failed"
        elif entry and not entry.plan.rows:  # its source had nothing left to answer
            final.status = "deleted"
        elif stop and (stop.status == "cancelled" or not entry or entry.tally.not_run):
            final.status = stop.status
        for kind in OUTPUT_KINDS:
            if entry and entry.parts[kind]:
                file = FileObject(
                    id=header.file_id(kind),
                    bytes=entry.sizes[kind],
                    created_at=int(final.at),
                    expires_at=int(final.at + header.keep_seconds),
                    filename=f"{header.id}_{kind}.jsonl",
                    purpose="batch_output",
                )
                files.complete(header.tenant, file, entry.parts[kind])
        if not (records := BatchRecords(self._services.store)).final(header.full_id):
            if header.output and header.output.whole:
                sink = self._io.sink(header.output)
                sink.write_table(view_of_ended(final), partial(files.content, header.tenant))
                if entry:
                    entry.notes = sink.problems
            records.end(final)

    def _report(self, entry: LedgerEntry) -> None:
        rows = 0 if self._stop else entry.plan.rows + entry.tally.more_pages - entry.tally.done
        seconds = REPORT_ROUNDS * self._services.settings.recovery_seconds
        batch = OpenBatch(entry.plan.model, rows, last_result_at=entry.marks[-1][0])
        self._services.fleet.report_batch(self._header.full_id, batch, seconds)

    def _stop_if_due(self) -> StopRequest | None:
        if (now := time.time()) > self._header.deadline:
            self._ledger.ask_to_stop(StopRequest(status="expired", at=now))
        elif self._io.is_obsolete():
            self._ledger.ask_to_stop(StopRequest(status="cancelled", at=now))
        else:
            return None
        return self._ledger.stop()

    def _next_entry(self, before: LedgerEntry) -> LedgerEntry:
        fresh = {"number": before.number + 1, "counted": [], "closed": []}
        entry = before.model_copy(update=fresh | {"running": dict(before.running)})
        # Redis is asked first: a chunk that has left the queue has all its segments in the store.
        full_ids = [self._key(number).full_id for number in entry.running]
        states = self._services.queue.claim_states(full_ids)
        claims = dict(zip(entry.running, states, strict=True))
        segments = self._count_segments(entry, claims)
        answered = sum(segment.head.tally.done for segment in segments)
        self._choose_chunks(entry, claims)
        if entry.counted or entry.closed or entry.issued > before.issued:
            segments += map_ahead(self._rest_of, entry.closed)
            _add_up(entry, segments, answered)
            if not self._ledger.add_entry(entry):
                self._again()
                return before
            self._feed_queue(entry, claims)
            return self._publish(before, entry, segments)
        self._feed_queue(before, claims)
        return before

    def _count_segments(
        self, entry: LedgerEntry, claims: dict[int, ClaimState]
    ) -> list[ResultSegment]:
        def new_segments(number: int) -> list[ResultSegment]:
            key, found = self._key(number), list[ResultSegment]()
            while segment := read_segment(store, key, had[number] + len(found)):
                found.append(segment)
                if segment.head.last:
                    break
            return found

        store, had, segments = self._services.store, dict(entry.running), list[ResultSegment]()
        claimed = [n for n in claims if claims[n] == "claimed"][:MOST_PEEKED]
        numbers = [n for n in claims if self._stop or claims[n] == "unknown" or n in claimed]
        for number, found in zip(numbers, map_ahead(new_segments, numbers), strict=True):
            segments += found
            entry.counted += [(number, had[number] + n) for n in range(len(found))]
            entry.running[number] += len(found)
            if found and found[-1].head.last:
                del entry.running[number]
        return segments

    def _choose_chunks(self, entry: LedgerEntry, claims: dict[int, ClaimState]) -> None:
        """Which to end without a worker, and which to put in the queue."""
        plan, now = entry.plan, time.time()
        if self._stop:
            untouched = all(claims[number] == "waiting" for number in entry.running)
            if not untouched and now < self._stop.at + STOP_SECONDS:
                self._again(self._stop.at + STOP_SECONDS - now)
                return
            entry.closed, entry.running = [*entry.running.items()], {}
        last = plan.chunks if self._stop else plan.refused
        while entry.issued < last and len(entry.closed) < MOST_CLOSED:
            entry.closed.append((entry.issued, 0))
            entry.issued += 1
        if entry.issued < last:
            self._again()
        elif not self._stop:
            claimed = sum(claims[number] == "claimed" for number in entry.running)
            eaten = math.ceil(entry.rate(now) * WAITING_SECONDS / CHUNK_ROWS)
            window = claimed + max(LEAST_WAITING, claimed, eaten)
            while entry.issued < plan.chunks and len(entry.running) < window:
                entry.running[entry.issued] = 0
                entry.issued += 1

    def _feed_queue(self, entry: LedgerEntry, claims: dict[int, ClaimState]) -> None:
        wanted = set() if self._stop else set(entry.running)
        queued = {number for number in claims if claims[number] != "unknown"}
        for number in sorted(wanted - queued):
            self._services.queue.add(entry.plan.model, self._key(number).full_id, self._io.lane)
        for number in queued - wanted:
            self._services.queue.remove(self._key(number).full_id)

    def _publish(
        self, before: LedgerEntry, entry: LedgerEntry, segments: list[ResultSegment]
    ) -> LedgerEntry:
        """Make an entry's rows readable. Whoever does it writes the same bytes."""
        header = self._header
        for kind in OUTPUT_KINDS:
            if entry.parts[kind] > (part := before.parts[kind]):
                lines = b"".join(segment.lines[kind] for segment in segments)
                self._services.files.write_part(header.tenant, header.file_id(kind), part, lines)
        if header.output and not header.output.whole:
            sink, answers = self._io.sink(header.output), list[AnswerLine]()
            for (number, at), segment in zip(entry.counted + entry.closed, segments, strict=True):
                answers += self._chunk(number, 0).answers_ended_by(segment, at)
            for_each(sink.write, answers)
            entry.notes = [*before.notes, *sink.problems][:MOST_NOTES]
        self._ledger.show_progress(entry)
        return entry

    def _segments_of(self, entry: LedgerEntry) -> list[ResultSegment]:
        def read(counted: tuple[int, int]) -> ResultSegment:
            if segment := read_segment(self._services.store, self._key(counted[0]), counted[1]):
                return segment
            raise _OvertakenError

        self._stop = self._stop or self._ledger.stop()
        return [*map_ahead(read, entry.counted), *map_ahead(self._rest_of, entry.closed)]

    def _rest_of(self, closed: tuple[int, int]) -> ResultSegment:
        return self._chunk(*closed).rest(NOT_RUN[self._stop.status] if self._stop else None)

    def _chunk(self, number: int, segments: int) -> Chunk:
        if chunk := Chunk.load(self._services.store, self._key(number), segments):
            return chunk
        raise _OvertakenError

    def _key(self, number: int) -> ChunkKey:
        return ChunkKey(self._header.full_id, self._plan.name, number)

    def _again(self, seconds: float = 0) -> None:
        self._services.task_queue.schedule(batch_task("advance", self._header.full_id), seconds)


def _add_up(entry: LedgerEntry, segments: list[ResultSegment], answered: int) -> None:
    entry.tally = sum((segment.head.tally for segment in segments), entry.tally)
    added = {kind: sum(len(segment.lines[kind]) for segment in segments) for kind in OUTPUT_KINDS}
    entry.sizes = {kind: entry.sizes[kind] + added[kind] for kind in OUTPUT_KINDS}
    entry.parts = {kind: entry.parts[kind] + bool(added[kind]) for kind in OUTPUT_KINDS}
    now, marks, total = time.time(), [*entry.marks], entry.marks[-1][1] + answered
    if not total:  # waiting for the first worker is no part of the rate
        marks = []
    elif len(marks) > 1 and marks[-1][0] - marks[-2][0] < MARK_SECONDS:
        marks.pop()
    while len(marks) > 1 and marks[1][0] < now - RATE_SECONDS:
        del marks[0]
    entry.marks = [*marks, (now, total)]
