"""Sort rows into a few bins, from best to worst: answers, then failures, then no answer."""

from dataclasses import dataclass

import numpy as np

from onbudget.planner.logs.parsing.row import ANSWERED, FAILED
from onbudget.planner.logs.traffic import Rows
from onbudget.planner.model import MORE_FAULTS, SLACK, Floats, Ints, Kind, Result
from onbudget.planner.slo import LONGEST

STEP = 0.02


@dataclass(frozen=True, eq=False)
class LatencyBins:
    """Each bin has the longest time of its rows, so that rounding never makes a plan look better.

    The first `answers` bins are answers. The last is for rows that give only a lower bound.
    Nothing shows that those would ever have been answered, so we assume that they would not.
    """

    seconds: Floats
    answers: int
    of_row: Ints
    exact: bool

    def __len__(self) -> int:
        return len(self.seconds)

    def kind(self, name: str, share: float, chances: Floats) -> Kind:
        kept = np.flatnonzero(chances[:-1] > 1e-9)
        results = np.where(kept < self.answers, Result.SUCCESS, Result.RETRYABLE)
        # Outcomes that are too rare to keep are shared out, or they would count as unanswered.
        total = chances[kept].sum() + chances[-1] * (chances[-1] > 1e-9)
        return Kind(name, share, self.seconds[kept], chances[kept] / total, results)

    def with_more_faults(self, chances: Floats) -> Floats:
        """Make failures and stalls (over twice the median) 10% more frequent."""
        median = self.seconds[chances.cumsum().searchsorted(0.5)]
        faults = (self.seconds > 2 * median + SLACK) | (np.arange(len(self)) >= self.answers)
        if not 0 < (rate := chances[faults].sum()) < 1 / MORE_FAULTS:
            return chances
        return chances * np.where(faults, MORE_FAULTS, (1 - rate * MORE_FAULTS) / (1 - rate))


def bin_rows(rows: Rows, most: int) -> LatencyBins:
    seconds = rows["ms"] / 1000
    of_row = np.full(len(rows), -1, np.int64)
    tops: list[Floats] = []
    for outcome, count in ((ANSWERED, most), (FAILED, most // 12 + 1)):
        chosen = (rows["outcome"] == outcome) & (seconds <= LONGEST)
        top, of_row[chosen] = _merged(seconds[chosen], rows["weight"][chosen], count)
        of_row[chosen] += sum(map(len, tops))
        tops.append(top)
    times = np.concatenate([*tops, [np.inf]])
    exact = bool(((times[of_row] == seconds) | (of_row < 0)).all())
    of_row[of_row < 0] = len(times) - 1
    return LatencyBins(times, len(tops[0]), of_row, exact)


def _merged(seconds: Floats, weights: Floats, most: int) -> tuple[Floats, Ints]:
    """Start with cells 2% wide, and merge those that lose least. The tail gets extra weight."""
    cell = (np.log1p(seconds * 10_000) / np.log1p(STEP)).astype(np.int64)
    mass = np.bincount(cell, weights)
    top = np.zeros(len(mass))
    np.maximum.at(top, cell, seconds)
    kept = np.flatnonzero(mass)
    weight = mass[kept] / np.sqrt(mass[kept][::-1].cumsum()[::-1])
    while len(kept) > most:
        at = int((weight[:-1] * np.diff(np.log(top[kept] + SLACK))).argmin())
        weight[at + 1] += weight[at]
        kept, weight = np.delete(kept, at), np.delete(weight, at)
    return top[kept], kept.searchsorted(np.arange(len(mass)))[cell]
