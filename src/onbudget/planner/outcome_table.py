"""A lookup table of the chance that an attempt has ended in each way by a given time.

Times are whole microseconds, so that sums and comparisons are exact.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onbudget.planner.model import Floats, Ints, Kind, Model, Result
from onbudget.retries.policy import Policy

MS = 1000.0
SECOND = 1e6
_NEVER = 2.0**40
"""Twelve days, which is longer than any ladder."""


def microseconds(seconds: Floats | Sequence[float] | float) -> Floats:
    return np.asarray(np.round(np.asarray(seconds, np.float64) * SECOND))


class Resolution(NamedTuple):
    """How finely an evaluator works. Times that it pools are all rounded up to the latest one."""

    pauses: int
    """How many values represent a pause with jitter."""
    failures: int
    """At how many different times one kind's attempts may fail."""
    branches: float
    """With more branches than this, those that start at nearly the same time are pooled."""
    pooling: float
    """How near those times must be at first, as a share of the time, when there is jitter."""
    rare: float = 0.0
    """When branches are pooled, those less likely than this are pooled whatever their time."""


FINE = Resolution(pauses=32, failures=32, branches=20_000, pooling=0.0)
COARSE = Resolution(pauses=4, failures=4, branches=math.inf, pooling=0.05)


class OutcomeTable:
    """It holds the kinds of several models one after another, so one pass evaluates them all."""

    def __init__(self, models: Sequence[Model], resolution: Resolution) -> None:
        kinds = [kind for model in models for kind in model.kinds]
        self.resolution, self.size = resolution, len(kinds)
        self.shares = np.zeros((len(kinds), len(models)))
        owners = [number for number, model in enumerate(models) for _ in model.kinds]
        self.shares[np.arange(len(kinds)), owners] = [kind.share for kind in kinds]
        self.shares /= self.shares.sum(axis=0)

        keys, sums = [], []
        for number, kind in enumerate(kinds):
            order = np.argsort(kind.seconds, kind="stable")
            keys.append(number * 2 * _NEVER + np.append(-1, _times(kind)[order]))
            by_result = kind.chances[order] * (kind.results[order] == np.c_[list(Result)])
            sums.append(np.hstack([np.zeros((len(Result), 1)), by_result.cumsum(axis=1)]))
        self._keys = np.concatenate(keys)
        self.succeeded, self.failed, self.final = np.hstack(sums)
        self.answered = self.succeeded + self.final
        self.failure_times, self.pooling = self._failure_times(kinds, Result.RETRYABLE)
        self.final_times, _ = self._failure_times(kinds, Result.FINAL)

        self.policy = Policy(backoff=models[0].backoff)
        self.starts_vary = bool(self.policy.backoff or self.failure_times.size)
        """Whether an attempt can start at different times, because of jitter or failures."""

    def index_at(self, kind: Ints, time: Floats) -> Ints:
        """Where `succeeded`, `failed`, `final` and `answered` hold the chances up to `time`."""
        keys = kind * (2 * _NEVER) + np.minimum(np.maximum(time, -1), _NEVER)
        return np.asarray(self._keys.searchsorted(keys, "right") - 1)

    def pauses(self, attempt: int) -> Floats:
        """Equally likely pauses before `attempt`, shortest first."""
        count = self.resolution.pauses if self.policy.backoff else 1
        draws = [step / count for step in reversed(range(count))]
        return microseconds([self.policy.pause_before(attempt, draw) for draw in draws])

    def _failure_times(self, kinds: Sequence[Kind], result: Result) -> tuple[Floats, float]:
        """A row of a few times for each kind, and the share by which they were pooled."""
        rows, widest = [], 0.0
        for kind in kinds:
            times = pooled = np.unique(_times(kind)[kind.results == result])
            pooling = 0.0
            while len(pooled) > self.resolution.failures:
                pooling = max(pooling * 1.5, 0.001)
                pooled = times[np.diff(pool_numbers(times, pooling), append=-1) != 0]
            rows.append(pooled)
            widest = max(widest, pooling)
        width = max(map(len, rows))
        return np.array([[*row, *[_NEVER] * (width - len(row))] for row in rows]), widest


def _times(kind: Kind) -> Floats:
    return np.minimum(microseconds(kind.seconds), _NEVER)


def pool_numbers(times: Floats, pooling: float) -> Ints:
    """Times that differ by less than the share `pooling` mostly get the same number."""
    return (np.log(times + MS) / math.log1p(pooling) if pooling else times).astype(np.int64)
