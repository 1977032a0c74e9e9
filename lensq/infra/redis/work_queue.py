"""The work queue: Redis streams of full ids for each model. The store can rebuild all of it.

A full id names a job or a chunk. A hash says where each one is, so that adding one twice adds it
once. Every call is safe to repeat, and raises `QueueError` if Redis does not answer.
"""

import time
from typing import Any, Literal, get_args

import redis

from lensq.infra.redis.client import RedisClient

# Watched folders can make thousands of batches, so their chunks have a stream of their own.
Lane = Literal["jobs", "batches", "watched"]
ClaimState = Literal["unknown", "waiting", "claimed"]

GROUP = "workers"
INDEX = "lensq:places"
OPEN_JOBS = "lensq:open-jobs"  # by tenant
ENDED = "lensq:ended"  # the channel on which each removed id is published
LOOK_SECONDS = 0.1  # between looks for lapsed claims that find none

_PRELUDE = f"""
local index, group = '{INDEX}', '{GROUP}'
local function locate(id)
  local entry, stream = string.match(redis.call('HGET', index, id) or '', '^(%S+) (.*)$')
  if entry and #redis.call('XRANGE', stream, entry, entry) > 0 then return stream, entry end
end
local function holder(stream, entry)
  local pending = stream and redis.pcall('XPENDING', stream, group, entry, entry, 1)[1]
  return pending and pending[2]
end
local function count(id, more)
  local tenant = string.match(id, '^([^/]+)/job_')
  local open = tenant and redis.call('HINCRBY', '{OPEN_JOBS}', tenant, more) or 0
  if tenant and open <= 0 then redis.call('HDEL', '{OPEN_JOBS}', tenant) end
  return open
end
"""
_ADD = """
if locate(ARGV[1]) then return count(ARGV[1], 0) end
local entry = redis.call('XADD', ARGV[2], '*', 'ticket', ARGV[1])
return count(ARGV[1], redis.call('HSET', index, ARGV[1], entry .. ' ' .. ARGV[2]))
"""
_UNKNOWN = """
local unknown = {}
for _, id in ipairs(ARGV) do
  if not locate(id) then table.insert(unknown, id) end
end
return unknown
"""
_CLAIM_STATES = """
local found = {}
for n, id in ipairs(ARGV) do
  local stream, entry = locate(id)
  found[n] = holder(stream, entry) and 'claimed' or stream and 'waiting' or 'unknown'
end
return found
"""
# XCLAIM would take a full id from whoever holds it, so the holder is checked first.
_SET_IDLE = """
local lost = {}
for n = 3, #ARGV do
  local stream, entry = locate(ARGV[n])
  if holder(stream, entry) == ARGV[1] then
    redis.call('XCLAIM', stream, group, ARGV[1], 0, entry, 'IDLE', ARGV[2], 'JUSTID')
  else
    table.insert(lost, ARGV[n])
  end
end
return lost
"""
_REMOVE = """
local stream, entry = locate(ARGV[1])
if stream then
  redis.call('XACK', stream, group, entry)
  redis.call('XDEL', stream, entry)
end
count(ARGV[1], 0 - redis.call('HDEL', index, ARGV[1]))
redis.call('PUBLISH', ARGV[2], ARGV[1])
"""
_FORGET_WORKERS = """
for _, found in ipairs(redis.call('XINFO', 'CONSUMERS', ARGV[1], group)) do
  local about = {}
  for n = 1, #found, 2 do about[found[n]] = found[n + 1] end
  if about.pending == 0 and about.idle > tonumber(ARGV[2]) then
    redis.call('XGROUP', 'DELCONSUMER', ARGV[1], group, about.name)
  end
end
"""


class WorkQueue(RedisClient):
    def __init__(self, url: str, claim_seconds: float) -> None:
        super().__init__(url, _PRELUDE)
        self._claim_ms = int(claim_seconds * 1000)
        self._next_look: dict[str, float] = {}

    def add(self, model: str, full_id: str, lane: Lane = "jobs") -> int:
        """For a job, returns `open_jobs` of its tenant."""
        return int(self._run(_ADD, full_id, _stream(model, lane)))

    def open_jobs(self, tenant: str) -> int:
        return int(self._redis.hget(OPEN_JOBS, tenant) or 0)

    def length(self, model: str, lane: Lane) -> tuple[int, float]:
        """With the time at which its first full id was added."""
        if not (first := self._redis.xrange(stream := _stream(model, lane), count=1)):
            return 0, 0
        return self._redis.xlen(stream), int(first[0][0].split("-")[0]) / 1000

    def unknown(self, full_ids: list[str]) -> list[str]:
        return list(self._run(_UNKNOWN, *full_ids))

    def claim_states(self, full_ids: list[str]) -> list[ClaimState]:
        return list(self._run(_CLAIM_STATES, *full_ids))

    def is_claimed(self, full_id: str) -> bool:
        return self.claim_states([full_id]) == ["claimed"]

    def claim(
        self, model: str, worker: str, count: int, wait: float, lanes: tuple[Lane, ...] = ("jobs",)
    ) -> list[str]:
        """Up to `count` full ids of each lane: those whose claim has lapsed, or else new ones."""
        streams = [_stream(model, lane) for lane in lanes]
        try:
            entries = [x for stream in streams for x in self._take_over(stream, worker, count)]
            if not entries:
                new, block = dict.fromkeys(streams, ">"), max(1, int(wait * 1000))
                found = self._redis.xreadgroup(GROUP, worker, new, count, block)
                entries = [entry for _, some in found for entry in some]
        except redis.ResponseError as error:
            if not str(error).startswith(("NOGROUP", "UNBLOCKED")):  # new, or flushed
                raise
            for stream in streams:
                self._make_group(stream)
            return self.claim(model, worker, count, wait, lanes)
        return [fields["ticket"] for _, fields in entries if fields]

    def renew(self, worker: str, full_ids: list[str]) -> list[str]:
        """Returns the full ids that are no longer this worker's: removed, or taken over."""
        return list(self._run(_SET_IDLE, worker, 0, *full_ids))

    def hand_back(self, worker: str, full_ids: list[str]) -> None:
        """Let other workers take these over at once."""
        self._run(_SET_IDLE, worker, self._claim_ms, *full_ids)

    def remove(self, full_id: str) -> None:
        """Drop the full id of what has ended, whoever holds it, and wake those who wait for it."""
        self._run(_REMOVE, full_id, ENDED)

    def forget_workers(self, model: str) -> None:
        """Redis remembers every worker it has met. Drop those that are quiet and hold nothing."""
        for stream in (_stream(model, lane) for lane in get_args(Lane)):
            self._make_group(stream)
            self._run(_FORGET_WORKERS, stream, self._claim_ms)

    def _take_over(self, stream: str, worker: str, count: int) -> list[Any]:
        if time.monotonic() < self._next_look.get(stream, 0):
            return []
        lapsed = self._redis.xpending_range(stream, GROUP, "-", "+", count, idle=self._claim_ms)
        if not (ids := [entry["message_id"] for entry in lapsed]):
            self._next_look[stream] = time.monotonic() + LOOK_SECONDS
        return self._redis.xclaim(stream, GROUP, worker, self._claim_ms, ids) if ids else []

    def _make_group(self, stream: str) -> None:
        try:
            self._redis.xgroup_create(stream, GROUP, id="0", mkstream=True)
        except redis.ResponseError as error:
            if not str(error).startswith("BUSYGROUP"):
                raise


def _stream(model: str, lane: Lane) -> str:
    return f"lensq:{lane}:{model}"
