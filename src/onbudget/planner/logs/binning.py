"""Sort rows into a few outcomes, from best to worst: answers, then failures, then silence."""

from dataclasses import dataclass

import numpy as np

from onbudget.planner.logs.parsing.row import ANSWERED, FAILED
from onbudget.planner.logs.traffic import Rows
from onbudget.planner.model import MORE_FAULTS, SLACK, Ending, Floats, Ints, Kind
from onbudget.planner.slo import LONGEST

STEP = 0.02


@dataclass(frozen=True, eq=False)
class Bins:
    """Each bin stands for the longest time in it, so that rounding never flatters.

    The last is for rows that give only a lower bound. Nothing shows that they would ever have been
    answered, so they are not.
    """

    seconds: Floats
    answers: int
    of_row: Ints
    exact: bool

    def __len__(self) -> int:
        return len(self.seconds)

    def kind(self, name: str, share: float, chances: Floats) -> Kind:
        kept = np.flatnonzero(chances[:-1] > 1e-9)
        endings = np.where(kept < self.answers, Ending.GOOD, Ending.RETRIED)
        # What is too rare to keep is shared out, or it would read as silence.
        total = chances[kept].sum() + chances[-1] * (chances[-1] > 1e-9)
        return Kind(name, share, self.seconds[kept], chances[kept] / total, endings)

    def faultier(self, chances: Floats) -> Floats:
        """With failures and stalls, which take over twice the median, 10% more frequent."""
        median = self.seconds[chances.cumsum().searchsorted(0.5)]
        faults = (self.seconds > 2 * median + SLACK) | (np.arange(len(self)) >= self.answers)
        if not 0 < (rate := chances[faults].sum()) < 1 / MORE_FAULTS:
            return chances
        return chances * np.where(faults, MORE_FAULTS, (1 - rate * MORE_FAULTS) / (1 - rate))


def bins_of(rows: Rows, most: int) -> Bins:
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
    return Bins(times, len(tops[0]), of_row, exact)


def _merged(seconds: Floats, weights: Floats, most: int) -> tuple[Floats, Ints]:
    """Cells 2% wide, joined where that costs least. The tail counts for more than its share."""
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
