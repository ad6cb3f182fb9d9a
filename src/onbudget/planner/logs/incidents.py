"""Find the spells in which much of the traffic was slow or failed at once.

A request that was slow in a spell and quick an hour later looks as if trying again would help. It
would not: the next attempt meets the same spell.
"""

import math

import numpy as np
from numpy.typing import NDArray

from onbudget.planner.model import SLACK, Floats, Ints

# A number of rows in a row, and how far from the usual share toward all of them must be bad.
_WINDOWS = ((1024, 0.15), (256, 0.2), (64, 0.3), (16, 0.6), (8, 1), (4, 1), (2, 1))
_SHARES = (0.1, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997)


def in_spells(bins: Ints, seconds: Floats, answers: int) -> NDArray[np.bool_]:
    """Which rows were bad among more bad ones than chance explains. `bins` is in order of time."""
    below = np.bincount(bins, minlength=len(seconds)).cumsum() / max(len(bins), 1)
    # A drift of a few milliseconds in the usual time is no spell.
    slow = int(seconds[:answers].searchsorted(1.5 * seconds[below.searchsorted(0.1)] + SLACK))
    limits = {min(max(int(below.searchsorted(share)) + 1, slow), answers) for share in _SHARES}
    found = np.zeros(len(bins), bool)
    for limit in sorted({*limits, answers}, reverse=True):
        bad = (bins >= limit) & ~found
        for width, level in _WINDOWS:
            spell = _crowded(bad, width, level)
            found |= spell
            bad &= ~spell
    return found


def _crowded(bad: NDArray[np.bool_], width: int, level: float) -> NDArray[np.bool_]:
    places = np.flatnonzero(bad)
    spell = np.zeros(len(bad), bool)
    usual = len(places) / max(len(bad), 1)
    need = math.ceil(width * (usual + (1 - usual) * level) - 1e-9)
    if len(places) < max(need, 1) or usual == 1:
        return spell
    starts = np.flatnonzero(places[need - 1 :] - places[: len(places) - need + 1] < width)
    by_chance = len(places) * sum(
        math.exp(
            _log_choose(width - 1, more)
            + more * math.log(usual)
            + (width - 1 - more) * math.log1p(-usual)
        )
        for more in range(need - 1, width)
    )
    # Windows overlap, so chance makes them in clumps, unless it hardly makes any.
    if len(starts) > (3 * by_chance + 6 + width / 2 if by_chance > 1e-3 else 0):
        edges = np.bincount(starts, minlength=len(places) + 1)
        edges -= np.bincount(starts + need, minlength=len(places) + 1)
        spell[places[edges.cumsum()[:-1] > 0]] = True
    return spell


def _log_choose(of: int, chosen: int) -> float:
    return math.lgamma(of + 1) - math.lgamma(chosen + 1) - math.lgamma(of - chosen + 1)
