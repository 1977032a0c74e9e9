"""The real scaling policy on a simulated ECS, with slow starts and Spot losses."""

import math
import random
from dataclasses import dataclass, field
from functools import partial

from lensq.infra.settings import Settings
from lensq.service.autoscale.backlog import Backlog
from lensq.service.autoscale.policy import Policy

TICK, HOUR = 10, 3600


@dataclass(frozen=True)
class World:
    """What is assumed of AWS and of the model. None of it was measured."""

    rate: float = 20  # rows a second from a full engine
    lightly_loaded: float = 8  # an engine with few rows takes up to this much longer for each
    notice_seconds: float = 60  # until an instance is asked for; not paid
    boot_seconds: float = 180
    load_seconds: float = 120
    linger_seconds: float = 900  # until ECS gives an empty instance back
    losses_an_hour: float = 0.2  # of each instance
    rows_lost: int = 256  # that a lost worker had half done


@dataclass
class Instance:
    paid_from: float
    booted_at: float
    empty_since: float
    works_from: float | None = None  # None while it has no worker


@dataclass
class Fleet:
    world: World
    most: int
    random: random.Random
    instances: list[Instance] = field(default_factory=list)

    def fit(self, now: float, count: int) -> None:
        """Place or stop workers, and start or give back instances, as ECS would."""
        placed = [x for x in self.instances if x.works_from is not None]
        for instance in placed[count:]:
            instance.works_from, instance.empty_since = None, now
        least = min(2, self.most) if count and not self.instances else 0  # ECS's way from zero
        while len(self.instances) < max(count, least):
            paid_from = now + self.world.notice_seconds
            booted_at = paid_from + self.world.boot_seconds * self.random.uniform(0.5, 1.5)
            self.instances.append(Instance(paid_from, booted_at, booted_at))
        empty = [x for x in self.instances if x.works_from is None]
        for instance in empty[: max(0, count - len(placed))]:
            instance.works_from = max(now, instance.booted_at) + self.world.load_seconds
        gone = now - self.world.linger_seconds
        self.instances = [x for x in self.instances if x.works_from or x.empty_since > gone]

    def lose_some(self, now: float) -> int:
        """Returns how many of them were working."""
        before, chance = self.working(now), self.world.losses_an_hour * TICK / HOUR
        self.instances = [x for x in self.instances if self.random.random() >= chance]
        return before - self.working(now)

    def working(self, now: float) -> int:
        return sum(x.works_from is not None and x.works_from <= now for x in self.instances)


@dataclass
class Run:
    counts: list[int] = field(default_factory=list)  # for each tick
    rows: list[int] = field(default_factory=list)  # open, as the policy saw them
    paid_seconds: float = 0
    useful_seconds: float = 0

    @property
    def drained_at(self) -> int:
        return TICK * (1 + max(n for n, rows in enumerate(self.rows) if rows))


def simulate(
    arrivals: dict[int, int],
    most: int,
    world: World = World(),
    scalers: int = 2,
    restarts_an_hour: float = 0,
    seed: int = 0,
) -> Run:
    """From zero and a new Redis, until no instance is left. `arrivals` has rows by second."""
    chance, run, usual = random.Random(seed), Run(), Settings.model_construct()
    new = partial(Policy, 0, most, usual.drain_seconds, usual.idle_seconds)
    fleet, policies = Fleet(world, most, chance), [new() for _ in range(scalers)]
    now, count, rows, answered, busy, redo, last = 0, 0, 0.0, 0.0, 0.0, 0.0, max(arrivals)
    while now <= last or rows or count or fleet.instances:
        rows += arrivals.get(now, 0)
        policies = [
            new() if chance.random() < restarts_an_hour * TICK / HOUR else x for x in policies
        ]
        backlog = Backlog(math.ceil(rows), 0, 0, fleet.working(now), answered, busy)
        for policy in policies:
            count = policy.choose(now, backlog, count)
        run.counts.append(count)
        run.rows.append(backlog.rows)
        fleet.fit(now, count)
        redo = min(rows, redo + fleet.lose_some(now) * world.rows_lost / 2)
        working = fleet.working(now)
        work = min(rows + redo, working * world.rate * TICK)
        done, redo = min(rows, max(0, work - redo)), max(0, redo - work)
        rows, answered = rows - done, answered + done
        busy += min(working * TICK, work / world.rate * world.lightly_loaded)
        run.paid_seconds += TICK * sum(x.paid_from <= now for x in fleet.instances)
        now += TICK
    run.useful_seconds = answered / world.rate
    return run


def stream(rows_a_second: float, seconds: int, start: int = 0) -> dict[int, int]:
    return dict.fromkeys(range(start, start + seconds, TICK), round(rows_a_second * TICK))


def main() -> None:
    an_hour = int(World.rate * HOUR)  # of one worker
    cases = [("One job", {0: 1}, 4)]
    cases += [(f"{most * an_hour:,} rows", {0: most * an_hour}, most) for most in (1, 10, 1000)]
    cases += [(f"{8000 * an_hour:,} rows", {0: 8000 * an_hour}, 1000)]
    cases += [("150 rows/s for 4 hours", stream(150, 4 * HOUR), 1000)]
    print("| Work | Cap | Most workers | Minutes to drain | GPU hours paid | Wasted |")
    print("|---|---|---|---|---|---|")
    for name, arrivals, most in cases:
        runs = [simulate(arrivals, most, seed=seed) for seed in range(10)]
        paid = sum(run.paid_seconds for run in runs)
        print(
            f"| {name} | {most:,} | {max(max(run.counts) for run in runs):,}",
            f"| {sum(run.drained_at for run in runs) / len(runs) / 60:.0f}",
            f"| {paid / len(runs) / HOUR:,.1f}",
            f"| {1 - sum(run.useful_seconds for run in runs) / paid:.0%} |",
        )


if __name__ == "__main__":
    main()
