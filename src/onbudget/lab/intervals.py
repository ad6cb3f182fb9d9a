"""What a finite sample says of the truth. Shares and percentiles use the exact binomial, since
the usual approximations fail just where an SLO lives: at a handful of failures."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from statistics import NormalDist, fmean, pstdev
from typing import NamedTuple

import numpy as np

from onbudget.lab.load import percentile

CONFIDENCE = 0.99
_TAIL = (1 - CONFIDENCE) / 2
_STEPS = 10**8


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def of_share(hits: int, count: int) -> Estimate:
    """The Clopper-Pearson interval."""

    def least(hits: int) -> float:
        def plausible(step: int) -> bool:
            return _likely_hits(count, step / _STEPS)[1] >= hits

        return bisect_left(range(_STEPS), True, key=plausible) / _STEPS

    return Estimate(hits / count, least(hits), 1 - least(count - hits))


def of_percentile(values: Sequence[float], rank: float) -> Estimate:
    """Between two of the values. With too few of them, there is no upper bound."""
    ordered = [0.0, *sorted(values), math.inf]
    fewest, most = _likely_hits(len(values), rank / 100)
    return Estimate(percentile(values, rank), ordered[fewest], ordered[most + 1])


def of_mean(values: Sequence[float]) -> Estimate:
    mean = fmean(values)
    margin = NormalDist().inv_cdf(1 - _TAIL) * pstdev(values) / math.sqrt(len(values))
    return Estimate(mean, mean - margin, mean + margin)


def _likely_hits(count: int, chance: float) -> tuple[int, int]:
    """The fewest and the most hits in `count` trials, leaving out `_TAIL` at each end."""
    if chance in (0, 1):
        return round(count * chance), round(count * chance)
    hits = np.arange(count)
    ratios = np.log((count - hits) / (hits + 1) * chance / (1 - chance))
    at_most = np.exp(count * math.log1p(-chance) + np.append(0, ratios).cumsum()).cumsum()
    fewest, most = np.searchsorted(at_most, [_TAIL, 1 - _TAIL])
    return int(fewest), int(most)
