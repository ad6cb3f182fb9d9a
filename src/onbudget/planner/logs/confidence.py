"""How much a number of requests can vouch for."""

import math
from typing import TypeVar

import numpy as np

from onbudget.planner.model import Floats

Z2 = 3.0
"""The square of the bounds' width in deviations. It gives about 96% on one side, and with no
failures it gives the rule of three."""

Share = TypeVar("Share", float, Floats)


def at_most(share: Share, trials: float) -> Share:
    """Wilson's upper bound on a share that was seen in `trials`."""
    spread = np.sqrt(np.maximum(share * (1 - share), 0) * trials * Z2 + Z2**2 / 4)
    bound: Share = (share * trials + Z2 / 2 + spread) / (trials + Z2)
    return bound


def at_least(share: float, trials: float) -> float:
    return max(1 - float(at_most(1 - share, trials)), 0.0)


def to_show(share: float, trials: float) -> float:
    """The share that must be seen for `at_least` to give `share`. Over 1 if none is enough."""
    return share + math.sqrt(share * (1 - share) * Z2 / trials)


def trials_needed(share: float) -> float:
    """The fewest trials that can vouch for `share`, if every one succeeds."""
    return math.inf if share >= 1 else math.ceil(round(Z2 * share / (1 - share), 6))
