"""What the planner knows of a dependency: for each kind of request, how one attempt may end."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from onbudget.http.semantics import retried_status
from onbudget.planner.scenario import Fault, LogNormal, Request, Scenario

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]

HEADROOMS = tuple(step / 100 for step in range(5, 55, 5))
"""How much longer every latency may be. A plan is asked for the first, and takes the most."""
SLACK = 0.005
"""Seconds added to every latency on top of that, for what real sockets cost."""
MORE_FAULTS = 1.1
GRID = 0.001
"""A log-normal attempt's time is rounded up by at most this share."""


class Ending(IntEnum):
    GOOD = 0
    RETRIED = 1
    """A failure after which the client tries again."""
    FINAL = 2
    """A failure that the client takes as the answer, such as a 501."""


@dataclass(frozen=True, eq=False)
class Kind:
    """A call keeps its kind, and each of its attempts draws one outcome afresh.

    The three arrays list the outcomes, in any order. What `chances` lacks of 1 never answers.
    """

    name: str
    share: float
    seconds: Floats
    chances: Floats
    endings: Ints

    def with_more_failures(self) -> "Kind":
        good = self.endings == Ending.GOOD
        bad = 1 - self.chances[good].sum()
        if not 0 < bad < 1:
            return self
        more = min(bad * MORE_FAULTS, 1)
        scale = np.where(good, (1 - more) / (1 - bad), more / bad)
        return replace(self, chances=self.chances * scale)


@dataclass(frozen=True, eq=False)
class Model:
    """A dependency, and the pause between attempts.

    Args:
        faultier: The same kinds with every fault 10% more frequent. If not given, failures and
            silences are made so.
        rounding: The share by which times were rounded up, if they stand for a continuous
            spread. Such a model has no instant at which an answer races with a rung.
    """

    kinds: Sequence[Kind]
    backoff: float = 0.0
    faultier: Sequence[Kind] | None = None
    rounding: float = 0.0

    def under_stress(self, headroom: float) -> "Model":
        kinds = self.faultier or [kind.with_more_failures() for kind in self.kinds]
        slower = [replace(kind, seconds=kind.seconds * (1 + headroom) + SLACK) for kind in kinds]
        return Model(slower, self.backoff, rounding=self.rounding)


def model_of(scenario: Scenario) -> Model:
    def kinds(more: float) -> list[Kind]:
        struck = _combine(scenario.faults, more)
        return [_kind(request, struck) for request in scenario.requests]

    spread = any(isinstance(request.latency, LogNormal) for request in scenario.requests)
    return Model(kinds(1), scenario.backoff, kinds(MORE_FAULTS), GRID if spread else 0.0)


def _combine(faults: Sequence[Fault], more: float) -> dict[tuple[float, Ending], float]:
    """The chance of each total delay and ending that the faults can give one attempt."""
    struck = {(0.0, Ending.GOOD): 1.0}
    for fault in faults:
        rate, ending = min(fault.rate * more, 1), _ending(fault)
        before, struck = struck, defaultdict(float)
        for (delay, earlier), chance in before.items():
            struck[delay, earlier] += chance * (1 - rate)
            struck[round(delay + fault.delay, 9), earlier or ending] += chance * rate
    return {outcome: chance for outcome, chance in struck.items() if chance > 0}


def _ending(fault: Fault) -> Ending:
    if fault.status:
        return Ending.RETRIED if retried_status(fault.status) else Ending.FINAL
    return Ending.RETRIED if fault.error else Ending.GOOD


def _kind(request: Request, struck: dict[tuple[float, Ending], float]) -> Kind:
    delays, endings = np.array(list(struck)).T
    chances = np.array(list(struck.values()))
    good = endings == Ending.GOOD
    if isinstance(request.latency, LogNormal):
        times, weights = _spread(request.latency, delays[good], chances[good])
    else:
        times, weights = delays[good] + request.latency, chances[good]
    return Kind(
        request.name,
        request.share,
        np.concatenate([times, delays[~good]]),
        np.concatenate([weights, chances[~good]]),
        np.concatenate([np.full(len(times), Ending.GOOD), endings[~good]]).astype(np.int64),
    )


def _spread(latency: LogNormal, delays: Floats, chances: Floats) -> tuple[Floats, Floats]:
    """A log-normal plus each of `delays`, as chances on a geometric grid of times."""
    scores, shares = _normal()
    work = latency.median * np.exp(latency.sigma * scores)
    first, last = max(work[0], 1e-6), work[-1] + delays.max(initial=0)
    steps = math.ceil(math.log(max(last / first, 1)) / math.log1p(GRID))
    times = first * (1 + GRID) ** np.arange(steps + 2.0)
    below = np.zeros_like(times)
    for delay, chance in zip(delays, chances, strict=True):
        below += chance * np.interp(times - delay, work, shares, left=0, right=1)
    weights = np.diff(below, prepend=0)
    return times[weights > 0], weights[weights > 0]


@cache
def _normal() -> tuple[Floats, Floats]:
    # Past six deviations lies one draw in a billion.
    scores = np.linspace(-6, 6, 4001)
    return scores, np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in scores.tolist()])
