"""The planner's model of a dependency: for each kind of request, how one attempt may end."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from onbudget.http.semantics import retried_status
from onbudget.planner.scenario import Fault, LogNormal, Request, Scenario

Floats: TypeAlias = NDArray[np.float64]
Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]

HEADROOMS = tuple(step / 100 for step in range(5, 55, 5))
"""Shares by which every latency may grow. A plan needs the first, and takes the most it can."""
SLACK = 0.005
"""Seconds that are added to every latency as well, for the overhead of real sockets."""
MORE_FAULTS = 1.1
GRID = 0.001
"""A log-normal attempt's time is rounded up by at most this share."""
# Only one draw in a billion is more than six standard deviations above the mean.
_SCORES = np.linspace(-6, 6, 4001)
_SHARES_BELOW = np.array([math.erfc(-score / math.sqrt(2)) / 2 for score in _SCORES.tolist()])


class Result(IntEnum):
    SUCCESS = 0
    RETRYABLE = 1
    FINAL = 2
    """A failure that the client does not retry, such as a 501."""


@dataclass(frozen=True, eq=False)
class Kind:
    """A kind of request. A call keeps its kind, and each of its attempts ends independently.

    The arrays list the possible outcomes, in any order. If `chances` sums to less than 1, the
    remaining attempts are never answered.
    """

    name: str
    share: float
    seconds: Floats
    chances: Floats
    results: Ints


@dataclass(frozen=True, eq=False)
class Model:
    """A dependency, and the pause between attempts.

    Attributes:
        with_more_faults: The same kinds with every fault 10% more frequent, if they have faults.
        rounding: The share by which times were rounded up, if they come from a continuous
            distribution. Such a model has no fixed latency that could race with a rung.
    """

    kinds: Sequence[Kind]
    backoff: float = 0.0
    with_more_faults: Sequence[Kind] | None = None
    rounding: float = 0.0

    def under_stress(self, headroom: float) -> "Model":
        kinds = self.with_more_faults or self.kinds
        slower = [replace(kind, seconds=kind.seconds * (1 + headroom) + SLACK) for kind in kinds]
        return Model(slower, self.backoff, rounding=self.rounding)

    def answers(self, *, final: bool = False) -> tuple[Floats, Floats]:
        """When first attempts succeed (or fail finally, if `final`), and the chance of each."""
        times = np.concatenate([kind.seconds for kind in self.kinds])
        chances = np.concatenate([kind.chances * kind.share for kind in self.kinds])
        results = np.concatenate([kind.results for kind in self.kinds])
        wanted = results != Result.RETRYABLE if final else results == Result.SUCCESS
        order = np.flatnonzero(wanted & (chances > 0) & np.isfinite(times))
        order = order[times[order].argsort()]
        return times[order], chances[order]


def model_of(scenario: Scenario) -> Model:
    def kinds(more: float) -> list[Kind]:
        effects = _combine(scenario.faults, more)
        return [_kind(request, effects) for request in scenario.requests]

    is_continuous = any(isinstance(request.latency, LogNormal) for request in scenario.requests)
    return Model(kinds(1), scenario.backoff, kinds(MORE_FAULTS), GRID if is_continuous else 0.0)


def _combine(faults: Sequence[Fault], more: float) -> dict[tuple[float, Result], float]:
    """The chance of each total delay and result that the faults can give one attempt."""
    effects = {(0.0, Result.SUCCESS): 1.0}
    for fault in faults:
        rate, result = min(fault.rate * more, 1), _result_of(fault)
        before, effects = effects, defaultdict(float)
        for (delay, earlier), chance in before.items():
            effects[delay, earlier] += chance * (1 - rate)
            effects[round(delay + fault.delay, 9), earlier or result] += chance * rate
    return {outcome: chance for outcome, chance in effects.items() if chance > 0}


def _result_of(fault: Fault) -> Result:
    if fault.status:
        return Result.RETRYABLE if retried_status(fault.status) else Result.FINAL
    return Result.RETRYABLE if fault.error else Result.SUCCESS


def _kind(request: Request, effects: dict[tuple[float, Result], float]) -> Kind:
    delays, results = np.array(list(effects)).T
    chances = np.array(list(effects.values()))
    good = results == Result.SUCCESS
    if isinstance(request.latency, LogNormal):
        times, weights = _log_normal_grid(request.latency, delays[good], chances[good])
    else:
        times, weights = delays[good] + request.latency, chances[good]
    seconds, weights = np.append(times, delays[~good]), np.append(weights, chances[~good])
    results = np.append(np.full(len(times), Result.SUCCESS), results[~good]).astype(np.int64)
    return Kind(request.name, request.share, seconds, weights, results)


def _log_normal_grid(latency: LogNormal, delays: Floats, chances: Floats) -> tuple[Floats, Floats]:
    """A log-normal latency plus each of `delays`, as chances on a geometric grid of times."""
    work = latency.median * np.exp(latency.sigma * _SCORES)
    first, last = max(work[0], 1e-6), work[-1] + delays.max(initial=0)
    steps = math.ceil(math.log(max(last / first, 1)) / math.log1p(GRID))
    times = first * (1 + GRID) ** np.arange(steps + 2.0)
    below = np.zeros_like(times)
    for delay, chance in zip(delays, chances, strict=True):
        below += chance * np.interp(times - delay, work, _SHARES_BELOW, left=0, right=1)
    weights = np.diff(below, prepend=0)
    return times[weights > 0], weights[weights > 0]
