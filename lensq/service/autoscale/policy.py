"""How many workers a model should have.

The count rises at once to what would keep up with arrivals and drain the backlog in time. A worker
that has started is paid for, so it then stays while there is a minute's work for it. Any count
between those two is left alone, so several processes can each run a policy without undoing each
other's work, and a new one lowers nothing until it has watched for a whole delay.
"""

import math
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from lensq.service.autoscale.backlog import Backlog
from lensq.service.batches.ordering import CHUNK_ROWS

MARK_SECONDS, MARKS = 30, 7  # rates are measured over the last three minutes
KEEP_SECONDS = 60  # of work for a worker to stay, and without it for all but the last to go
HEADROOM = 1.25  # over steady arrivals, within which no worker is stopped
BLIND_SECONDS = 60  # after this long without a look, what was seen before is not trusted


@dataclass(frozen=True)
class Mark:
    at: float
    backlog: Backlog


class Policy:
    def __init__(self, least: int, most: int, drain_seconds: float, idle_seconds: float) -> None:
        self._least, self._most = least, most
        self._drain_seconds, self._idle_seconds = drain_seconds, idle_seconds
        self._rate = 0.0  # rows a second from one worker that has plenty to do; 0 if unknown
        self._marks: deque[Mark] = deque(maxlen=MARKS)
        self._recent_needs: deque[tuple[float, int]] = deque()  # when, and how many had work
        self._looked_at = self._needed_at = -math.inf
        self._chosen = 0

    def choose(self, now: float, backlog: Backlog, current: int) -> int:
        """`current` is the count that is asked for now, with the workers that are starting."""
        if now - self._looked_at > BLIND_SECONDS or current > self._chosen:
            self._record_need(now, current)  # someone knew more than we do
        self._looked_at = now
        self._measure(now, backlog)
        arrivals = self._arrivals()
        wanted = self._enough(backlog.rows, self._drain_seconds, arrivals)
        useful = self._enough(backlog.rows, KEEP_SECONDS, arrivals * HEADROOM)
        if backlog.rows and not (self._rate and len(self._marks) == MARKS):
            useful = current  # it is too early to tell
        self._record_need(now, max(wanted, useful))
        last = int(now - self._needed_at <= self._idle_seconds)
        needed = max(last, *(count for _, count in self._recent_needs))
        self._chosen = min(self._most, max(self._least, wanted, min(current, needed)))
        return self._chosen

    def _enough(self, rows: int, seconds: float, arrivals: float) -> int:
        """Until the rate is known, one. A backlog is shared out in chunks, and no finer."""
        if not (rows and self._rate):
            return min(rows, 1)
        for_backlog = min(rows / seconds / self._rate, rows / CHUNK_ROWS)
        return math.ceil(for_backlog + arrivals / self._rate)

    def _record_need(self, now: float, count: int) -> None:
        self._recent_needs.append((now, count))
        while now - self._recent_needs[0][0] > min(KEEP_SECONDS, self._idle_seconds):
            self._recent_needs.popleft()
        if count:
            self._needed_at = now

    def _measure(self, now: float, backlog: Backlog) -> None:
        marks = self._marks
        if marks and backlog.answered < marks[-1].backlog.answered:  # Redis started afresh
            marks.clear()
        if marks and now - marks[-1].at < MARK_SECONDS:
            return
        marks.append(Mark(now, backlog))
        # An engine with few rows is slower for each, so only times with a queue show its rate.
        full = [(a.backlog, b.backlog) for a, b in pairwise(marks) if _had_a_queue(a, b)]
        answered = sum(after.answered - before.answered for before, after in full)
        busy = sum(after.busy_seconds - before.busy_seconds for before, after in full)
        if answered and busy > 0:
            self._rate = answered / busy
        elif not self._rate and backlog.busy_seconds >= MARK_SECONDS:
            self._rate = backlog.answered / backlog.busy_seconds

    def _arrivals(self) -> float:
        """Rows a second that have come all through the marks. One batch is no stream."""
        if len(self._marks) < MARKS:
            return 0
        totals = [(x.at, x.backlog.rows + x.backlog.answered) for x in self._marks]
        return max(0, min((b - a) / (end - start) for (start, a), (end, b) in pairwise(totals)))


def _had_a_queue(before: Mark, after: Mark) -> bool:
    """More rows were open, first and last, than were answered in between."""
    answered = after.backlog.answered - before.backlog.answered
    return min(before.backlog.rows, after.backlog.rows) > answered
