"""Follow every way that a call can go, for many ladders at once, by the rules of core/call.py.

A path is a kind of request and what has happened to its call so far. Attempts are independent
within a kind, so a path needs only its chance and the instants at which attempts started.
Times are whole microseconds, so that sums and comparisons are exact.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onbudget.planner.model import Ending, Flags, Floats, Ints, Kind, Model
from onbudget.retries.call import SHORTEST_ATTEMPT
from onbudget.retries.policy import Policy

MS = 1000.0
SECOND = 1e6
_NEVER = 2.0**40
"""Twelve days: later than any ladder ends."""


def microseconds(seconds: Floats | Sequence[float] | float) -> Floats:
    return np.asarray(np.round(np.asarray(seconds, np.float64) * SECOND))


class Grain(NamedTuple):
    """How finely paths are told apart. Whatever is pooled takes its latest time."""

    pauses: int
    """Values that stand for a jittered pause."""
    failures: int
    """Instants at which one kind's attempts may fail."""
    paths: float
    """Past this many, paths that start at nearly the same time are pooled."""
    pooling: float
    """How near that is at first, as a share of the time, when there is jitter."""
    rare: float = 0.0
    """Where paths are pooled anyway, those less likely than this are pooled whatever their time."""


FINE = Grain(pauses=32, failures=32, paths=20_000, pooling=0.0)
COARSE = Grain(pauses=4, failures=4, paths=math.inf, pooling=0.05)


class Table:
    """The chance that an attempt has ended in each way by a given time, for each kind.

    It holds the kinds of several models, one after another, so that one pass judges them all.
    """

    def __init__(self, models: Sequence[Model], grain: Grain) -> None:
        kinds = [kind for model in models for kind in model.kinds]
        self.grain, self.size = grain, len(kinds)
        self.shares = np.zeros((len(kinds), len(models)))
        owners = [number for number, model in enumerate(models) for _ in model.kinds]
        self.shares[np.arange(len(kinds)), owners] = [kind.share for kind in kinds]
        self.shares /= self.shares.sum(axis=0)

        keys, sums = [], []
        for number, kind in enumerate(kinds):
            order = np.argsort(kind.seconds, kind="stable")
            keys.append(number * 2 * _NEVER + np.append(-1, _times(kind)[order]))
            by_ending = kind.chances[order] * (kind.endings[order] == np.c_[list(Ending)])
            sums.append(np.hstack([np.zeros((len(Ending), 1)), by_ending.cumsum(axis=1)]))
        self._keys = np.concatenate(keys)
        self.good, self.failed, self.final = np.hstack(sums)
        self.answered = self.good + self.final
        self.failure_times, self.pooling = _instants(kinds, Ending.RETRIED, grain.failures)
        self.final_times, _ = _instants(kinds, Ending.FINAL, grain.failures)

        self.backoff = models[0].backoff
        self._policy = Policy(backoff=self.backoff)

    def by(self, kind: Ints, time: Floats) -> Ints:
        """Where `good`, `failed`, `final` and `answered` hold the chances up to `time`."""
        keys = kind * (2 * _NEVER) + np.minimum(np.maximum(time, -1), _NEVER)
        return np.asarray(self._keys.searchsorted(keys, "right") - 1)

    def pauses(self, attempt: int) -> Floats:
        """Equally likely pauses before `attempt`, shortest first."""
        count = self.grain.pauses if self.backoff else 1
        draws = [step / count for step in reversed(range(count))]
        return microseconds([self._policy.pause_before(attempt, draw) for draw in draws])


def _times(kind: Kind) -> Floats:
    return np.minimum(microseconds(kind.seconds), _NEVER)


def _bins(times: Floats, pooling: float) -> Ints:
    return (np.log(times + MS) / math.log1p(pooling) if pooling else times).astype(np.int64)


def _instants(kinds: Sequence[Kind], ending: Ending, most: int) -> tuple[Floats, float]:
    """A row of instants for each kind, and the share by which they were pooled to fit."""
    rows, widest = [], 0.0
    for kind in kinds:
        times = pooled = np.array(sorted(set(_times(kind)[kind.endings == ending].tolist())))
        pooling = 0.0
        while len(pooled) > most:
            pooling = max(pooling * 1.5, 0.001)
            pooled = times[np.diff(_bins(times, pooling), append=-1) != 0]
        rows.append(pooled)
        widest = max(widest, pooling)
    instants = np.full((len(kinds), max(map(len, rows))), _NEVER)
    for padded, row in zip(instants, rows, strict=True):
        padded[: len(row)] = row
    return instants, widest


class Paths(NamedTuple):
    group: Ints
    """The ladder's number times the number of kinds, plus the kind's."""
    chance: Floats
    now: Floats
    running: Floats
    """When hedging, the start of each earlier attempt, or -1 if it failed before its rung."""

    def only(self, which: Ints | Flags) -> "Paths":
        return Paths._make(column[which] for column in self)

    def weighed(self, factor: Floats) -> "Paths":
        return self._replace(chance=self.chance * factor).only(factor > 0)

    def plus(self, other: "Paths") -> "Paths":
        return Paths._make(map(np.concatenate, zip(self, other, strict=True)))


class Walk(ABC):
    """The paths of `ladders`, a row for each. Results have a row a ladder and a column a kind.

    An answer that arrives exactly at a rung counts as cut, as it is on real sockets.
    """

    def __init__(self, table: Table, ladders: Floats, budget: float) -> None:
        self.table, self.ladders, self.budget = table, ladders, budget
        self.work = 0
        """How many paths were followed."""
        self.stretch = 1.0
        """The factor by which pooling may have lengthened a call."""
        self._pooling = table.grain.pooling if table.backoff or table.pooling else 0.0
        self._groups = groups = len(ladders) * table.size
        self.success = np.zeros((len(ladders), table.size))
        self.reached: list[Floats] = []
        """For each rung, the chance that its attempt is made."""

        paths = Paths(np.arange(groups), np.ones(groups), np.zeros(groups), np.zeros((groups, 0)))
        for step in range(ladders.shape[1]):
            self.work += len(paths.group)
            rungs = ladders[paths.group // table.size, step:]
            latest = np.minimum(rungs.sum(axis=1), budget - paths.now)
            if step + 1 == ladders.shape[1]:
                self._last(paths, latest)
            else:
                rung = np.minimum(rungs[:, 0], latest)
                paths = self._pool(self._attempt(paths, rung, latest, table.pauses(step + 2)))

    @abstractmethod
    def _attempt(self, paths: Paths, rung: Floats, latest: Floats, pauses: Floats) -> Paths:
        """Account for an attempt that another may follow. The paths on which one does."""

    @abstractmethod
    def _last(self, paths: Paths, latest: Floats) -> None:
        """Account for the attempt on the last rung."""

    @abstractmethod
    def ended_by(self, time: Floats) -> Floats:
        """The chance that the call is over, well or badly, by `time`: one value for each kind."""

    def _sum(self, group: Ints, chances: Floats) -> Floats:
        sums = np.bincount(group, chances, self._groups)
        return np.asarray(sums, np.float64).reshape(-1, self.table.size)

    def _fits(self, start: Floats) -> Flags:
        return self.budget - start >= SHORTEST_ATTEMPT * SECOND

    def _room(self, now: Floats, pauses: Floats) -> Floats:
        """The chance that a pause from `now` leaves room for another attempt."""
        return np.asarray(self._fits(now[:, None] + pauses).mean(axis=1))

    def _failures(self, paths: Paths, rung: Floats) -> Paths:
        """The paths on which the attempt fails before its rung, at the instant when it does."""
        table = self.table
        kind = paths.group % table.size
        times = np.minimum(table.failure_times[kind], rung[:, None] - 1)
        chances = table.failed[table.by(kind[:, None], times)]
        chances[:, 1:] -= chances[:, :-1].copy()
        rows, columns = np.nonzero(chances > 0)
        self.stretch *= 1 + table.pooling
        self.work += times.size
        failed = paths.only(rows).weighed(chances[rows, columns])
        failed = failed._replace(now=failed.now + times[rows, columns])
        return self._pool(failed) if table.backoff else failed

    def _after_pause(self, paths: Paths, pauses: Floats) -> Paths:
        starts = paths.now[:, None] + pauses
        rows, columns = np.nonzero(self._fits(starts))
        self.work += starts.size
        chance = paths.chance[rows] / len(pauses)
        return Paths(paths.group[rows], chance, starts[rows, columns], paths.running[rows])

    def _pool(self, paths: Paths) -> Paths:
        """Join the paths that have the same future, or nearly so where there are too many."""
        if len(paths.group) == 0 or not (self.table.backoff or self.table.failure_times.size):
            return paths
        grain = self.table.grain
        pooling = self._pooling
        times = np.column_stack([paths.now, paths.running])
        common = paths.chance >= (grain.rare if pooling else 0)
        while True:
            # One key for a row of bins, by a multiplicative hash that wraps round 2**64.
            keys = paths.group
            for column in times.T:
                bins = np.where(column < 0, -1, _bins(column, pooling) * common)
                keys = keys * 0x5851F42D4C957F2D + bins
            order = keys.argsort()
            firsts = np.flatnonzero(np.append(True, np.diff(keys[order])))
            if len(firsts) <= grain.paths or pooling > 1:
                break
            pooling = max(pooling * 2, 0.001)
        self._pooling = pooling
        self.stretch *= 1 + pooling
        times = np.maximum.reduceat(times[order], firsts)
        chance = np.add.reduceat(paths.chance[order], firsts)
        return Paths(paths.group[order[firsts]], chance, times[:, 0], times[:, 1:])
