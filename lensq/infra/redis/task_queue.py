"""Which tasks are due, and when. All of it can be rebuilt from the store.

Celery on Redis can neither wait three days nor merge equal messages, so a task stays here until it
is due. It is then held while it runs. If it is scheduled again meanwhile, it runs again afterwards.

Tasks share a concurrency key if one cause can slow them all, such as a dead webhook receiver. Each
key has a limit on running tasks, which grows by one with each success and drops to one after a
failure. A key starts with its tenant's name, and all of a tenant's keys also share one limit.
"""

import time
from dataclasses import dataclass
from typing import Literal

from lensq.infra.redis.client import RedisClient

TaskKind = Literal["plan", "advance", "notify"]

WAKE = "lensq:agenda:wake"
FIRST_LIMIT, MOST_LIMIT = 4, 32
# Each is below the number of threads for its kind, so that one tenant cannot take them all.
TENANT_LIMITS: dict[TaskKind, int] = {"plan": 4, "advance": 12, "notify": 64}

# `keys` holds the concurrency keys, ordered by when each next needs a look. `known` holds all ids.
_PRELUDE = f"""
local keys, now = 'lensq:agenda:' .. ARGV[1], tonumber(ARGV[2])
local known, limits = keys .. ':known', keys .. ':widths'
local function due(key) return keys .. ':due:' .. key end
local function held(key) return keys .. ':held:' .. key end
local function tenant_held(key) return keys .. ':tenant:' .. string.match(key, '^[^ /]*') end
local function limit(key) return tonumber(redis.call('HGET', limits, key)) or {FIRST_LIMIT} end
local function first(set, after)
  return tonumber(redis.call('ZRANGEBYSCORE', set, after, 'inf', 'WITHSCORES', 'LIMIT', 0, 1)[2])
    or math.huge
end
local function look(key, at)
  if redis.call('ZADD', keys, 'LT', 'CH', at, key) > 0 then
    redis.call('LPUSH', '{WAKE}', '')
    redis.call('LTRIM', '{WAKE}', 0, 0)
  end
end
"""
_SCHEDULE = """
redis.call('ZADD', due(ARGV[3]), 'LT', ARGV[5], ARGV[4])
redis.call('SADD', known, ARGV[4])
look(ARGV[3], ARGV[5])
"""
_TAKE = """
local room, taken = tonumber(ARGV[3]), {}
for _, key in ipairs(redis.call('ZRANGEBYSCORE', keys, 0, now, 'LIMIT', 0, room)) do
  for _, lapsed in ipairs(redis.call('ZRANGEBYSCORE', held(key), 0, now)) do
    redis.call('ZREM', held(key), lapsed)
    redis.call('ZADD', due(key), 'LT', now, lapsed)
  end
  redis.call('ZREMRANGEBYSCORE', tenant_held(key), 0, now)
  local share = tonumber(ARGV[5]) - redis.call('ZCARD', tenant_held(key))
  local free = math.min(limit(key) - redis.call('ZCARD', held(key)), share)
  local ready = redis.call('ZRANGEBYSCORE', due(key), 0, now, 'LIMIT', 0, limit(key))
  for _, id in ipairs(ready) do
    if free > 0 and #taken < room and redis.call('ZADD', held(key), 'NX', ARGV[4], id) > 0 then
      redis.call('ZREM', due(key), id)
      table.insert(taken, {key, id})
      redis.call('ZADD', tenant_held(key), ARGV[4], id)
      free, share = free - 1, share - 1
    end
  end
  local later = math.min(first(due(key), '(' .. ARGV[2]), first(held(key), 0))
  if #taken == room then
    redis.call('ZADD', keys, now, key)
    break
  elseif share <= 0 then
    redis.call('ZADD', keys, math.min(later, now + 0.2), key)
  elseif later < math.huge then
    redis.call('ZADD', keys, later, key)
  else
    redis.call('ZREM', keys, key)
    redis.call('HDEL', limits, key)
  end
end
return {taken, tostring(first(keys, 0))}
"""
_RENEW = """
redis.call('ZADD', held(ARGV[3]), 'XX', ARGV[5], ARGV[4])
redis.call('ZADD', tenant_held(ARGV[3]), 'XX', ARGV[5], ARGV[4])
"""
_FINISH = f"""
local key, id = ARGV[3], ARGV[4]
redis.call('ZREM', held(key), id)
redis.call('ZREM', tenant_held(key), id)
if not redis.call('ZSCORE', due(key), id) then redis.call('SREM', known, id) end
redis.call('HSET', limits, key, ARGV[5] == '1' and math.min(limit(key) + 1, {MOST_LIMIT}) or 1)
redis.call('ZREM', keys, key)
look(key, now)
"""
_KNOWN = "return redis.call('SMISMEMBER', known, unpack(ARGV, 3))"


@dataclass(frozen=True)
class Task:
    kind: TaskKind
    full_id: str
    concurrency_key: str


class TaskQueue(RedisClient):
    """Every call is safe to repeat, and raises `QueueError` if Redis does not answer."""

    def __init__(self, url: str, hold_seconds: float) -> None:
        super().__init__(url, _PRELUDE)
        self._hold_seconds = hold_seconds

    def schedule(self, task: Task, seconds: float = 0) -> None:
        """Make it due in `seconds`, unless it is due sooner."""
        self._about(task, _SCHEDULE, time.time() + seconds)

    def take(self, kind: TaskKind, room: int) -> tuple[list[Task], float]:
        """Hold up to `room` due tasks. Also says in how many seconds to look again."""
        now = time.time()
        taken, later = self._run(
            _TAKE, kind, now, room, now + self._hold_seconds, TENANT_LIMITS[kind]
        )
        return [Task(kind, full_id, key) for key, full_id in taken], float(later) - now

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

    def _about(self, task: Task, script: str, argument: float) -> None:
        self._run(script, task.kind, time.time(), task.concurrency_key, task.full_id, argument)
