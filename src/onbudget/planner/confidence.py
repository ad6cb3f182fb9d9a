"""Confidence bounds: what a finite sample says about the true share, percentile or mean.

A drill needs both ends of an interval, and uses the exact binomial distribution. Approximations
are wrong at the lower end when there are only a few failures, which is the usual case for an SLO.
A log needs only the pessimistic end, for counts that may be fractions, and uses Wilson's bound.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev
from typing import NamedTuple, TypeVar

import numpy as np

from onbudget.planner.model import Floats

CONFIDENCE = 0.99
"""The confidence level of an `Interval`."""
Z2 = 3.0
"""The square of z in Wilson's bound: about 96% on one side, and the rule of three."""
_TAIL = (1 - CONFIDENCE) / 2
_STEPS = 10**8

Share = TypeVar("Share", float, Floats)


class Interval(NamedTuple):
    """A measured value and its confidence interval."""

    value: float
    low: float
    high: float


def share_interval(hits: int, count: int) -> Interval:
    """The Clopper-Pearson interval."""

    def lowest(hits: int) -> float:
        step = bisect_left(range(_STEPS), hits, key=lambda n: _likely_hits(count, n / _STEPS)[1])
        return step / _STEPS

    return Interval(hits / count, lowest(hits), 1 - lowest(count - hits))


def percentile_interval(values: Sequence[float], rank: float) -> Interval:
    """The nearest-rank percentile. With too few values, it has no upper bound."""
    ordered = [0.0, *sorted(values), math.inf]
    place = max(math.ceil(len(values) * rank / 100 - 1e-9), 1)
    fewest, most = _likely_hits(len(values), rank / 100)
    return Interval(ordered[place], ordered[fewest], ordered[most + 1])


def mean_interval(values: Sequence[float]) -> Interval:
    mean = fmean(values)
    margin = NormalDist().inv_cdf(1 - _TAIL) * pstdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - margin, mean + margin)


def binomial(count: int, chance: float) -> Floats:
    """The probability of each number of hits, from 0 to `count`. `chance` is not 0 or 1."""
    hits = np.arange(count)
    ratios = np.log((count - hits) / (hits + 1) * chance / (1 - chance))
    return np.asarray(np.exp(count * math.log1p(-chance) + np.append(0, ratios).cumsum()))


def _likely_hits(count: int, chance: float) -> tuple[int, int]:
    """The fewest and the most hits in `count` trials, leaving out `_TAIL` at each end."""
    if chance in (0, 1):
        return round(count * chance), round(count * chance)
    fewest, most = binomial(count, chance).cumsum().searchsorted([_TAIL, 1 - _TAIL])
    return int(fewest), int(most)


def upper_bound(share: Share, trials: float) -> Share:
    """Wilson's upper bound on a share that was seen in `trials`."""
    spread = np.sqrt(np.maximum(share * (1 - share), 0) * trials * Z2 + Z2**2 / 4)
    bound: Share = (share * trials + Z2 / 2 + spread) / (trials + Z2)
    return bound


def lower_bound(share: float, trials: float) -> float:
    return max(1 - float(upper_bound(1 - share, trials)), 0.0)


def share_needed(share: float, trials: float) -> float:
    """The share that must be seen for `lower_bound` to give `share`. Over 1 if none is enough."""
    return share + math.sqrt(share * (1 - share) * Z2 / trials)


def trials_needed(share: float) -> float:
    """The fewest trials that can prove `share`, if every one succeeds."""
    return math.inf if share >= 1 else math.ceil(round(Z2 * share / (1 - share), 6))
