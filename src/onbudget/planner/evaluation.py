"""Judge one policy against a model: success, percentiles and load, by calculation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onbudget.durations import Duration
from onbudget.errors import ConfigError
from onbudget.planner.evaluators import walk
from onbudget.planner.model import Floats, Model
from onbudget.planner.outcome_table import FINE, MS, SECOND, Table, Walk, microseconds
from onbudget.planner.slo import Slo
from onbudget.retries.policy import Policy

EPSILON = 1e-11
"""Chances this close are equal: 0.75 + 0.24 must reach 99%."""
USUAL_RANKS = (50.0, 95.0, 99.0)


@dataclass(frozen=True)
class Figures:
    """`percentiles` maps a rank to seconds, nearest-rank over all calls, failed ones too."""

    success: float
    attempts_per_call: float
    percentiles: Mapping[float, float]

    def as_json(self) -> dict[str, Any]:
        return {
            "success": self.success,
            "percentiles_ms": {f"{rank:g}": ms(time) for rank, time in self.percentiles.items()},
            "attempts_per_call": self.attempts_per_call,
        }


class Objective(NamedTuple):
    """One line of an SLO. `success` is a share; the others are in seconds."""

    name: str
    wanted: float
    got: float
    met: bool


@dataclass(frozen=True)
class Evaluation(Figures):
    """What `policy` gives, and whether that meets the SLO.

    Args:
        reached: For each rung, the share of calls that make its attempt.
        kinds: The figures of each kind of request, if they were asked for.
        error: A share and a number of seconds: times may be too long by the sum of the two.
    """

    policy: Policy
    lines: tuple[Objective, ...]
    reached: tuple[float, ...]
    kinds: tuple[Figures, ...]
    error: tuple[float, float]

    @property
    def feasible(self) -> bool:
        return all(line.met for line in self.lines)

    @property
    def timeouts(self) -> tuple[float, ...]:
        return self.policy.timeouts or ()

    @property
    def worst_case(self) -> float:
        return worst_case(self.policy)

    def as_json(self) -> dict[str, Any]:
        return {
            "feasible": self.feasible,
            "timeouts_ms": [ms(rung) for rung in self.timeouts],
            "hedge": self.policy.hedge,
            **super().as_json(),
            "worst_case_ms": ms(self.worst_case),
        }


def ms(seconds: float) -> float:
    value = round(seconds * 1000, 3)
    return int(value) if value.is_integer() else value


def policy_for(model: Model, timeouts: Iterable[Duration], slo: Slo, hedge: bool = False) -> Policy:
    """The policy under which the client does what the planner calculates."""
    return Policy(timeouts=timeouts, backoff=model.backoff, total=slo.budget, hedge=hedge)


def worst_case(policy: Policy) -> float:
    pauses = sum(policy.longest_pause(attempt) for attempt in range(2, policy.max_attempts + 1))
    return round(min(sum(policy.timeouts or ()) + pauses, policy.call_limit), 6)


def evaluate(model: Model, policy: Policy, slo: Slo, *, by_kind: bool = False) -> Evaluation:
    """Judge a policy that `policy_for` made."""
    paths = _walk(model, policy)
    shares = paths.table.shares[:, 0]
    ranks = sorted({*slo.percentiles, *USUAL_RANKS})
    reached = np.concatenate(paths.reached)
    success = _tidy(paths.success[0] @ shares)
    times = {rank: float(_percentile(paths, rank, shares)[0]) for rank in ranks}

    lines = []
    if slo.success is not None:
        lines.append(Objective("success", slo.success, success, success >= slo.success - EPSILON))
    for rank, limit in slo.percentiles.items():
        lines.append(Objective(f"p{rank:g}", limit, times[rank], times[rank] <= limit + EPSILON))
    if slo.budget is not None:
        worst = worst_case(policy)
        lines.append(Objective("budget", slo.budget, worst, worst <= slo.budget + EPSILON))

    kinds = []
    if by_kind:
        own = {rank: _percentile(paths, rank, None) for rank in ranks}
        for kind, attempts in enumerate(reached.sum(axis=0)):
            percentiles = {rank: float(own[rank][kind]) for rank in ranks}
            kinds.append(Figures(_tidy(paths.success[0, kind]), _tidy(attempts), percentiles))

    pauses = sum(policy.longest_pause(attempt) for attempt in range(2, len(reached) + 1))
    error = (
        paths.stretch * (1 + model.rounding) - 1,
        pauses / 2 / FINE.pauses + (paths.stretch - 1) * MS / SECOND,
    )
    steps = tuple(map(_tidy, reached @ shares))
    attempts = _tidy(reached.sum(axis=0) @ shares)
    return Evaluation(success, attempts, times, policy, tuple(lines), steps, tuple(kinds), error)


def meets(model: Model, policy: Policy, slo: Slo) -> bool:
    """Whether the SLO's success and percentiles hold: quicker than finding the figures."""
    return bool(shortfalls(_walk(model, policy), slo).max() == 0)


def shortfalls(paths: Walk, slo: Slo) -> Floats:
    """For each line (success first), ladder and model: by how many times too many calls miss."""
    goals = [(slo.success or 0.0, paths.success)]
    for rank, limit in slo.percentiles.items():
        goals.append((rank / 100, paths.ended_by(np.full(paths.table.size, microseconds(limit)))))
    return np.array(
        [
            np.maximum(goal - EPSILON - got @ paths.table.shares, 0) / max(1 - goal, 1e-6)
            for goal, got in goals
        ]
    )


def _walk(model: Model, policy: Policy) -> Walk:
    if not policy.timeouts:
        raise ConfigError("The planner judges ladders: give the policy its timeouts.")
    budget = math.inf if policy.total is None else float(microseconds(policy.total))
    return walk(Table([model], FINE), microseconds(policy.timeouts)[None], budget, policy.hedge)


def _percentile(paths: Walk, rank: float, shares: Floats | None) -> Floats:
    """The first microsecond by which `rank` percent have ended: overall, or of each kind."""
    pauses = sum(paths.table.pauses(step + 1)[-1] for step in range(1, paths.ladders.shape[1]))
    low = np.full(paths.table.size, -1.0)
    high = np.full(paths.table.size, min(paths.ladders.sum() + pauses, paths.budget))
    while (high - low).max() > 1:
        middle = np.ceil((low + high) / 2)
        ended = paths.ended_by(middle)[0]
        enough = (ended if shares is None else ended @ shares) >= rank / 100 - EPSILON
        low, high = np.where(enough, low, middle), np.where(enough, middle, high)
    return np.asarray(high / SECOND)


def _tidy(value: float | np.floating[Any] | Floats) -> float:
    return round(float(value), 12) + 0.0
