"""Find incidents: periods in which much of the traffic was slow or failed at once.

If a request was slow during an incident and quick an hour later, it looks as if a retry would
have helped. It would not have, because the retry would have been in the same incident.
"""

import math

import numpy as np

from onbudget.planner.confidence import binomial
from onbudget.planner.model import SLACK, Floats, Ints, Mask

# A window's width in rows, and how many must be bad: 0 is the usual share, and 1 is all of them.
_WINDOWS = ((1024, 0.15), (256, 0.2), (64, 0.3), (16, 0.6), (8, 1), (4, 1), (2, 1))
_SHARES = (0.1, 0.5, 0.75, 0.9, 0.97, 0.99, 0.997)


def in_incidents(bins: Ints, seconds: Floats, answers: int) -> Mask:
    """The bad rows that are closer together than chance explains. `bins` is in order of time."""
    below = np.bincount(bins, minlength=len(seconds)).cumsum() / max(len(bins), 1)
    # A drift of a few milliseconds in the usual time is not an incident.
    slow = int(seconds[:answers].searchsorted(1.5 * seconds[below.searchsorted(0.1)] + SLACK))
    limits = {min(max(int(below.searchsorted(share)) + 1, slow), answers) for share in _SHARES}
    found = np.zeros(len(bins), bool)
    for limit in sorted({*limits, answers}, reverse=True):
        bad = (bins >= limit) & ~found
        for width, level in _WINDOWS:
            incident = _clustered(bad, width, level)
            found |= incident
            bad &= ~incident
    return found


def _clustered(bad: Mask, width: int, level: float) -> Mask:
    places = np.flatnonzero(bad)
    incident = np.zeros(len(bad), bool)
    usual = len(places) / max(len(bad), 1)
    need = math.ceil(width * (usual + (1 - usual) * level) - 1e-9)
    if len(places) < max(need, 1) or usual == 1:
        return incident
    starts = np.flatnonzero(places[need - 1 :] - places[: len(places) - need + 1] < width)
    by_chance = len(places) * binomial(width - 1, usual)[need - 1 :].sum()
    # Windows overlap, so those that occur by chance come in groups. The margin allows for that.
    if len(starts) > (3 * by_chance + 6 + width / 2 if by_chance > 1e-3 else 0):
        edges = np.bincount(starts, minlength=len(places) + 1)
        edges -= np.bincount(starts + need, minlength=len(places) + 1)
        incident[places[edges.cumsum()[:-1] > 0]] = True
    return incident
