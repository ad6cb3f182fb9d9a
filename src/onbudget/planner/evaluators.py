"""Follow every way that a call can go, for many ladders at once, by the rules of retries/call.py.

A branch is a kind of request and what has happened to its call so far. Attempts are independent
within a kind, so a branch needs only its chance and the times at which its attempts started.
"""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onbudget.planner.model import Floats, Ints, Mask
from onbudget.planner.outcome_table import SECOND, OutcomeTable, pool_numbers
from onbudget.retries.call import SHORTEST_ATTEMPT


class Branches(NamedTuple):
    group: Ints
    """The ladder's number times the number of kinds, plus the kind's."""
    chance: Floats
    now: Floats
    running: Floats
    """When hedging, the start of each earlier attempt, or -1 if it failed before its rung."""

    def only(self, which: Ints | Mask) -> "Branches":
        return Branches._make(column[which] for column in self)

    def scaled(self, factor: Floats) -> "Branches":
        return self._replace(chance=self.chance * factor).only(factor > 0)

    def plus(self, other: "Branches") -> "Branches":
        return Branches._make(map(np.concatenate, zip(self, other, strict=True)))


class Evaluator(ABC):
    """`ladders` has a row for each ladder. Results have the same rows, and a column for each kind.

    An answer that arrives exactly at a rung counts as cut, as it would be on real sockets.
    """

    def __init__(self, table: OutcomeTable, ladders: Floats, budget: float) -> None:
        self.table, self.ladders, self.budget = table, ladders, budget
        self.work = 0
        """How many branches were followed."""
        self.pooling_factor = 1.0
        """The factor by which pooling may have lengthened a call."""
        self._pooling = table.resolution.pooling if table.policy.backoff or table.pooling else 0.0
        self._groups = groups = len(ladders) * table.size
        self.success = np.zeros((len(ladders), table.size))
        self.reached: list[Floats] = []
        """For each rung, the chance that its attempt is made."""
        self._endings: list[Any] = []
        """The ways in which a call can end, in the form that the subclass's `ended_by` needs."""

        start = np.zeros(groups)
        branches = Branches(np.arange(groups), np.ones(groups), start, np.zeros((groups, 0)))
        for step in range(ladders.shape[1]):
            self.work += len(branches.group)
            self.reached.append(self._sum(branches.group, self._chance_of_attempt(branches)))
            rungs = ladders[branches.group // table.size, step:]
            latest = np.minimum(rungs.sum(axis=1), budget - branches.now)
            if step + 1 == ladders.shape[1]:
                self._wait_out(branches, latest)
            else:
                rung = np.minimum(rungs[:, 0], latest)
                branches = self._pool(self._step(branches, rung, latest, table.pauses(step + 2)))

    @abstractmethod
    def _step(self, branches: Branches, rung: Floats, latest: Floats, pauses: Floats) -> Branches:
        """Count an attempt that is not the last. Return the branches on which another follows."""

    @abstractmethod
    def _wait_out(self, branches: Branches, latest: Floats) -> None:
        """Count an attempt that no other follows, and that may run for `latest`."""

    @abstractmethod
    def ended_by(self, time: Floats) -> Floats:
        """The chance that the call has succeeded or failed by `time` (a value for each kind)."""

    def _chance_of_attempt(self, branches: Branches) -> Floats:
        return branches.chance

    def _sum(self, group: Ints, chances: Floats) -> Floats:
        sums = np.bincount(group, chances, self._groups)
        return np.asarray(sums, np.float64).reshape(-1, self.table.size)

    def _has_time(self, start: Floats) -> Mask:
        return self.budget - start >= SHORTEST_ATTEMPT * SECOND

    def _chance_to_fit(self, now: Floats, pauses: Floats) -> Floats:
        """The chance that a pause from `now` leaves time for another attempt."""
        return np.asarray(self._has_time(now[:, None] + pauses).mean(axis=1))

    def _failures(self, branches: Branches, rung: Floats) -> Branches:
        """The branches on which the attempt fails before its rung, at the time when it fails."""
        table, kind = self.table, branches.group % self.table.size
        times = np.minimum(table.failure_times[kind], rung[:, None] - 1)
        chances = table.failed[table.index_at(kind[:, None], times)]
        chances[:, 1:] -= chances[:, :-1].copy()
        rows, columns = np.nonzero(chances > 0)
        self.pooling_factor *= 1 + table.pooling
        self.work += times.size
        failed = branches.only(rows).scaled(chances[rows, columns])
        failed = failed._replace(now=failed.now + times[rows, columns])
        return self._pool(failed) if table.policy.backoff else failed

    def _after_pause(self, branches: Branches, pauses: Floats) -> Branches:
        starts = branches.now[:, None] + pauses
        rows, columns = np.nonzero(self._has_time(starts))
        self.work += starts.size
        chance = branches.chance[rows] / len(pauses)
        return Branches(branches.group[rows], chance, starts[rows, columns], branches.running[rows])

    def _pool(self, branches: Branches) -> Branches:
        """Merge branches that have the same future, or nearly the same if there are too many."""
        if len(branches.group) == 0 or not self.table.starts_vary:
            return branches
        resolution, pooling = self.table.resolution, self._pooling
        times = np.column_stack([branches.now, branches.running])
        common = branches.chance >= (resolution.rare if pooling else 0)
        while True:
            # Each branch gets one key, from a multiplicative hash that wraps around at 2**64.
            keys = branches.group
            for column in times.T:
                pools = np.where(column < 0, -1, pool_numbers(column, pooling) * common)
                keys = keys * 0x5851F42D4C957F2D + pools
            order = keys.argsort()
            firsts = np.flatnonzero(np.append(True, np.diff(keys[order])))
            if len(firsts) <= resolution.branches or pooling > 1:
                break
            pooling = max(pooling * 2, 0.001)
        self._pooling = pooling
        self.pooling_factor *= 1 + pooling
        times = np.maximum.reduceat(times[order], firsts)
        chance = np.add.reduceat(branches.chance[order], firsts)
        return Branches(branches.group[order[firsts]], chance, times[:, 0], times[:, 1:])


def evaluator_for(table: OutcomeTable, ladders: Floats, budget: float, hedge: bool) -> Evaluator:
    return (_Hedged if hedge else _Sequential)(table, ladders, budget)


class _Wait(NamedTuple):
    """A wait of `limit` from `start`, with the weight of each way in which it can end the call."""

    group: Ints
    start: Floats
    limit: Floats
    answer: Floats
    failure: Floats
    timeout: Floats


class _Sequential(Evaluator):
    def _step(self, branches: Branches, rung: Floats, latest: Floats, pauses: Floats) -> Branches:
        table, (group, chance, now, _) = self.table, branches
        at = table.index_at(group % table.size, rung - 1)
        fits = self._chance_to_fit(now + rung, pauses)
        self.success += self._sum(group, chance * fits * table.succeeded[at])
        # If no other attempt fits, this one keeps the rest of the ladder's time. That counts its
        # early failures as ends, although they may leave time to retry, so we subtract them.
        self._wait_out(branches.scaled(1 - fits), latest[fits < 1])
        self._endings.append(_Wait(group, now, rung, chance * fits, chance * (fits - 1), 0 * now))

        failed = self._failures(branches, rung)
        ended = failed.scaled(1 - self._chance_to_fit(failed.now, pauses))
        zero = 0 * ended.now
        self._endings.append(_Wait(ended.group, ended.now, zero, zero, zero, ended.chance))

        timed_out = 1 - table.answered[at] - table.failed[at]
        cut = branches._replace(now=now + rung).scaled(timed_out)
        return self._after_pause(failed.plus(cut), pauses)

    def _wait_out(self, branches: Branches, latest: Floats) -> None:
        table, (group, chance, now, _) = self.table, branches
        at = table.index_at(group % table.size, latest - 1)
        self.success += self._sum(group, chance * table.succeeded[at])
        timed_out = 1 - table.answered[at] - table.failed[at]
        self._endings.append(_Wait(group, now, latest, chance, chance, chance * timed_out))

    @cached_property
    def _all_waits(self) -> tuple[Ints, _Wait]:
        waits = _Wait(*map(np.concatenate, zip(*self._endings, strict=True)))
        return waits.group % self.table.size, waits

    def ended_by(self, time: Floats) -> Floats:
        table, (kind, waits) = self.table, self._all_waits
        waited = time[kind] - waits.start
        at = table.index_at(kind, np.minimum(waited, waits.limit - 1))
        ended = waits.answer * table.answered[at] + waits.failure * table.failed[at]
        return self._sum(waits.group, ended + waits.timeout * (waited >= waits.limit))


class _Race(NamedTuple):
    """Branches on which no further attempt starts, with a column for each running attempt.

    A branch ignores answers. That is what keeps its attempts independent of each other.
    """

    branches: Branches
    early: Floats
    """The chance that the attempt fails before its rung, which other branches count."""
    end: Floats


class _Hedged(Evaluator):
    def _step(self, branches: Branches, rung: Floats, latest: Floats, pauses: Floats) -> Branches:
        hedged = self._started(branches)._replace(now=branches.now + rung)
        fits = self._has_time(hedged.now)
        self._finish(hedged.only(~fits), (branches.now + latest)[~fits], rung[~fits])

        # The attempt's start is kept, because it sets the end if no other attempt follows.
        bounded = self.budget < np.inf
        failed = self._failures(self._started(branches) if bounded else branches, rung)
        step = branches.running.shape[1]
        running = np.column_stack([failed.running[:, :step], np.full(len(failed.now), -1.0)])
        if bounded:
            blocked = 1 - self._chance_to_fit(failed.now, pauses)
            rest = self.ladders[failed.group // self.table.size, step:].sum(axis=1)
            end = np.minimum(failed.running[:, step] + rest, self.budget)[blocked > 0]
            self._finish(failed._replace(running=running).scaled(blocked), end, 0 * end)
        return hedged.only(fits).plus(self._after_pause(failed._replace(running=running), pauses))

    def _wait_out(self, branches: Branches, latest: Floats) -> None:
        self._finish(self._started(branches), branches.now + latest, 0 * latest)

    def _started(self, branches: Branches) -> Branches:
        return branches._replace(running=np.column_stack([branches.running, branches.now]))

    def _rungs(self, branches: Branches) -> Floats:
        return self.ladders[branches.group // self.table.size, : branches.running.shape[1]]

    def _early_failure(self, branches: Branches, rungs: Floats) -> Floats:
        at = self.table.index_at(branches.group[:, None] % self.table.size, rungs - 1)
        return np.asarray(self.table.failed[at])

    def _index_at(self, branches: Branches, time: Floats) -> Ints:
        kind = branches.group[:, None] % self.table.size
        return self.table.index_at(kind, time - branches.running)

    def _joint(self, branches: Branches, chances: Floats) -> Floats:
        """The chance of the branch, multiplied by `chances` for each attempt that is running."""
        columns = np.where(branches.running < 0, 1, chances).T
        return np.asarray(math.prod(columns, start=branches.chance))

    def _chance_of_attempt(self, branches: Branches) -> Floats:
        answered = self.table.answered[self._index_at(branches, branches.now[:, None] - 1)]
        unanswered = 1 - self._early_failure(branches, self._rungs(branches)) - answered
        return self._joint(branches, unanswered)

    def _finish(self, branches: Branches, end: Floats, newest_rung: Floats) -> None:
        if len(end) == 0:
            return
        table, rungs = self.table, self._rungs(branches)
        rungs[:, -1] = newest_rung
        race = _Race(branches, early := self._early_failure(branches, rungs), end)
        self._endings.append(race)
        unanswered = 1 - early - table.answered[self._index_at(branches, end[:, None] - 1)]
        answered = self._joint(branches, 1 - early) - self._joint(branches, unanswered)
        self.success += self._sum(branches.group, answered - self._final_first(race))

    def _final_first(self, race: _Race) -> Floats:
        """The chance that the first answer is a failure which is not retried."""
        table, branches = self.table, race.branches
        kind, columns = branches.group % table.size, np.arange(branches.running.shape[1])
        lost = np.zeros(len(kind))
        for column, start in enumerate(branches.running.T):
            before = np.zeros(len(kind))
            for times in table.final_times[kind].T:
                times = np.minimum(times, race.end - 1 - start)
                upto = table.final[table.index_at(kind, times)]
                # If two answers arrive at the same time, the older attempt's is used.
                rivals = self._index_at(branches, (start + times)[:, None] - (columns > column))
                chances = 1 - race.early - table.answered[rivals]
                chances[:, column] = upto - before
                lost += self._joint(branches, chances) * (start >= 0)
                before = upto
        return lost

    def ended_by(self, time: Floats) -> Floats:
        table, ended = self.table, np.zeros_like(self.success)
        for branches, early, end in self._endings:
            when = time[branches.group % table.size]
            at = self._index_at(branches, when[:, None])
            unanswered = self._joint(branches, 1 - early - table.answered[at])
            all_failed = self._joint(branches, np.maximum(table.failed[at] - early, 0))
            waiting = (unanswered - all_failed * (when >= branches.now)) * (when < end)
            ended += self._sum(branches.group, self._joint(branches, 1 - early) - waiting)
        return ended
