"""Which tasks are due, and when. All of it can be rebuilt from the store.

Celery on Redis can neither wait three days nor merge equal messages, so a task stays here until it
is due. A task is then held, so that it runs once at a time; wanted again meanwhile, it runs again.

Tasks share a lane if one cause can slow them all, such as a dead receiver. A lane runs few tasks at
once: one more with each that goes well, and only one after a failure.
A lane's name starts with its tenant's, and all of one tenant's lanes have a bound together.
"""

import time
from dataclasses import dataclass
from typing import Literal

from lensq.infra.redis.client import RedisClient

TaskKind = Literal["plan", "advance", "notify"]

WAKE = "lensq:agenda:wake"
FIRST_WIDTH, MOST_WIDTH = 4, 32
TENANT_WIDTHS: dict[TaskKind, int] = {
    "plan": 4,
    "advance": 12,
    "notify": 64,
}  # each below the threads

# `lanes` is ordered by when each lane next needs a look. `known` holds every task's full id.
_PRELUDE = f"""
local lanes, now = 'lensq:agenda:' .. ARGV[1], tonumber(ARGV[2])
local known, widths = lanes .. ':known', lanes .. ':widths'
local function due(lane) return lanes .. ':due:' .. lane end
local function held(lane) return lanes .. ':held:' .. lane end
local function theirs(lane) return lanes .. ':tenant:' .. string.match(lane, '^[^ /]*') end
local function width(lane) return tonumber(redis.call('HGET', widths, lane)) or {FIRST_WIDTH} end
local function first(key, after)
  return tonumber(redis.call('ZRANGEBYSCORE', key, after, 'inf', 'WITHSCORES', 'LIMIT', 0, 1)[2])
    or math.huge
end
local function look(lane, at)
  if redis.call('ZADD', lanes, 'LT', 'CH', at, lane) > 0 then
    redis.call('LPUSH', '{WAKE}', '')
    redis.call('LTRIM', '{WAKE}', 0, 0)
  end
end
"""
_WANT = """
redis.call('ZADD', due(ARGV[3]), 'LT', ARGV[5], ARGV[4])
redis.call('SADD', known, ARGV[4])
look(ARGV[3], ARGV[5])
"""
_TAKE = """
local room, taken = tonumber(ARGV[3]), {}
for _, lane in ipairs(redis.call('ZRANGEBYSCORE', lanes, 0, now, 'LIMIT', 0, room)) do
  for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', held(lane), 0, now)) do
    redis.call('ZREM', held(lane), lapsed)
    redis.call('ZADD', due(lane), 'LT', now, lapsed)
  end
  redis.call('ZREMRANGEBYSCORE', theirs(lane), 0, now)
  local share = tonumber(ARGV[5]) - redis.call('ZCARD', theirs(lane))
  local free = math.min(width(lane) - redis.call('ZCARD', held(lane)), share)
  local ready = redis.call('ZRANGEBYSCORE', due(lane), 0, now, 'LIMIT', 0, width(lane))
  for _, ticket in ipairs(ready) do
    if free > 0 and #taken < room and redis.call('ZADD', held(lane), 'NX', ARGV[4], ticket) > 0 then
      redis.call('ZREM', due(lane), ticket)
      table.insert(taken, {lane, ticket})
      redis.call('ZADD', theirs(lane), ARGV[4], ticket)
      free, share = free - 1, share - 1
    end
  end
  local later = math.min(first(due(lane), '(' .. ARGV[2]), first(held(lane), 0))
  if #taken == room then
    redis.call('ZADD', lanes, now, lane)
    break
  elseif share <= 0 then
    redis.call('ZADD', lanes, math.min(later, now + 0.2), lane)
  elseif later < math.huge then
    redis.call('ZADD', lanes, later, lane)
  else
    redis.call('ZREM', lanes, lane)
    redis.call('HDEL', widths, lane)
  end
end
return {taken, tostring(first(lanes, 0))}
"""
_RENEW = """
redis.call('ZADD', held(ARGV[3]), 'XX', ARGV[5], ARGV[4])
redis.call('ZADD', theirs(ARGV[3]), 'XX', ARGV[5], ARGV[4])
"""
_FINISH = f"""
local lane, ticket = ARGV[3], ARGV[4]
redis.call('ZREM', held(lane), ticket)
redis.call('ZREM', theirs(lane), ticket)
if not redis.call('ZSCORE', due(lane), ticket) then redis.call('SREM', known, ticket) end
redis.call('HSET', widths, lane, ARGV[5] == '1' and math.min(width(lane) + 1, {MOST_WIDTH}) or 1)
redis.call('ZREM', lanes, lane)
look(lane, now)
"""
_KNOWN = "return redis.call('SMISMEMBER', known, unpack(ARGV, 3))"


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    full_id: str
    lane: str


class TaskQueue(RedisClient):
    """Every call is safe to repeat, and raises `QueueError` if Redis does not answer."""

    def __init__(self, url: str, hold_seconds: float) -> None:
        super().__init__(url, _PRELUDE)
        self._hold_seconds = hold_seconds

    def schedule(self, task: Task, seconds: float = 0) -> None:
        """Make it due in `seconds`, unless it is due sooner."""
        self._about(task, _WANT, time.time() + seconds)

    def take(self, kind: TaskKind, room: int) -> tuple[list[Task], float]:
        """Hold up to `room` due tasks. Also says in how many seconds to look again."""
        now = time.time()
        taken, later = self._run(
            _TAKE, kind, now, room, now + self._hold_seconds, TENANT_WIDTHS[kind]
        )
        return [Task(kind, full_id, lane) for lane, full_id in taken], float(later) - now

    def renew(self, task: Task) -> None:
        self._about(task, _RENEW, time.time() + self._hold_seconds)

    def finish(self, task: Task, went_well: bool) -> None:
        self._about(task, _FINISH, int(went_well))

    def unknown(self, kind: TaskKind, full_ids: list[str]) -> list[str]:
        known = self._run(_KNOWN, kind, 0, *full_ids)
        return [full_id for full_id, found in zip(full_ids, known, strict=True) if not found]

    def wait(self, seconds: float) -> None:
        """Returns early if there may be something new to take."""
        self._redis.blpop([WAKE], max(seconds, 0.002))

    def unstarted(self, celery_queue: str) -> int:
        return int(self._redis.llen(celery_queue))

    def _about(self, task: Task, script: str, argument: float) -> None:
        self._run(script, task.kind, time.time(), task.lane, task.full_id, argument)
