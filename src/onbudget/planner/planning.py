"""A plan: the ladder that was found or given, what stands beside it, and what is out of reach."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onbudget.durations import Duration
from onbudget.errors import ConfigError
from onbudget.planner.evaluation import Evaluation, evaluate, meets, ms, policy_for
from onbudget.planner.model import HEADROOMS, Kind, Model
from onbudget.planner.search import Ladder, Search
from onbudget.planner.slo import LONGEST, Slo
from onbudget.retries.policy import DEFAULT_RETRY_QUOTA, Policy

MAX_GIVEN_RUNGS = 10
MAX_GIVEN_HEDGED = 6
"""Each hedge doubles the ways in which attempts can overlap."""
ASSUMED_SUCCESS = 0.99
"""Aimed at when the SLO is silent, or the cheapest way to be quick would be to fail at once."""
QUOTA_MARGIN = 1.3
"""Retries come in bursts, and a quota that earns only their average would often be empty."""

_SUCCESSES = (0.99999, 0.9999, 0.9995, 0.999, 0.998, 0.995, *(n / 100 for n in range(99, -1, -1)))
_LIMITS = sorted(
    {
        round(digits * 10**power) / 1000
        for power in range(-1, 6)
        for digits in (*range(10, 30), *range(30, 100, 5))
    }
)


@dataclass(frozen=True)
class Plan(Evaluation):
    """The verdict on the ladder to use, and its context.

    Args:
        searched: The planner found the ladder; it was not given.
        headroom: How much longer every latency may be, as a share, with 5 ms on top and faults
            10% more frequent, before the ladder misses its SLO. `None` if not even 5%.
        outage_attempts: Attempts per call when every attempt times out, before the quota acts.
        alternatives: Under "single", "shortest", and "hedged" or "unhedged".
        nearest: If no ladder meets the SLO, the nearest that one does. The ladder is for that.
    """

    model: Model
    slo: Slo
    searched: bool
    headroom: float | None
    outage_attempts: float
    alternatives: Mapping[str, Evaluation]
    nearest: Slo | None

    @property
    def retries_per_success(self) -> float:
        return _retries_per_success(self)

    def as_json(self) -> dict[str, Any]:
        policy = self.policy
        return super().as_json() | {
            "backoff_ms": ms(policy.backoff),
            "total_ms": None if policy.total is None else ms(policy.total),
            "retry_quota": policy.retry_quota,
            "headroom": self.headroom,
            "attempts_in_outage": self.outage_attempts,
            "error_bound": {"share": round(self.error[0], 6), "ms": ms(self.error[1])},
            "slo": str(self.slo),
            "missed": [line.name for line in self.lines if not line.met],
            "nearest_slo": None if self.nearest is None else str(self.nearest),
            "kinds": [
                {"name": kind.name, "share": kind.share, **figures.as_json()}
                for kind, figures in zip(self.model.kinds, self.kinds, strict=True)
            ],
            "alternatives": {name: other.as_json() for name, other in self.alternatives.items()},
        }


def evaluate_ladder(
    model: Model, slo: Slo, timeouts: Iterable[Duration], hedge: bool = False
) -> Plan:
    policy = policy_for(model, timeouts, slo, hedge)
    rungs = policy.timeouts or ()
    if len(rungs) > (most := MAX_GIVEN_HEDGED if hedge else MAX_GIVEN_RUNGS):
        raise ConfigError(f"timeouts has {len(rungs)} rungs, over the planner's limit of {most}.")
    if not all(0.001 <= rung <= LONGEST for rung in rungs):
        raise ConfigError("timeouts must each lie from 1 ms to one hour.")
    return _plan(model, slo, policy, slo)


def find_plan(model: Model, slo: Slo, hedge: bool = False, *, alternatives: bool = True) -> Plan:
    """The cheapest ladder that meets `slo`, or else the one for the nearest SLO."""
    if not slo:
        raise ConfigError(
            "There is no SLO to plan for. Add an [slo] table, or --slo success=99%,p95=300ms."
        )
    aim = slo if slo.success is not None else _most_success(model, slo, ASSUMED_SUCCESS, hedge)
    ladder, nearest, wanted = cheapest(model, aim, hedge), None, aim.success
    if ladder is None:
        bare = Search(model, aim, hedge, headrooms=())
        ladder = (found := bare.best("attempts")) and bare.rounded(found)
    if ladder is None:
        aim = nearest = _nearest(model, aim, hedge)
        ladder = cheapest(model, aim, hedge) or (1000,) * (1 + hedge)

    def policy(rungs: Ladder, hedged: bool, under: Slo = aim) -> Policy:
        return policy_for(model, [rung / 1000 for rung in rungs], under, hedged)

    others = {}
    if alternatives:
        plain = Search(model, aim, hedge=False)
        others["single"] = policy(plain.rounded(plain.single(), together=True), False)
        same = Search(model, aim, hedge=True) if hedge else plain
        if shortest := same.best("worst case"):
            others["shortest"] = policy(same.rounded(shortest), hedge)
        # A hedge may reach what no plain ladder does.
        for goal in [replace(slo, success=wanted), aim] if nearest else [aim]:
            if other := cheapest(model, goal, not hedge, roomy=not model.rounding):
                others["unhedged" if hedge else "hedged"] = policy(other, not hedge, goal)
                break
    return replace(
        _plan(model, slo, policy(ladder, hedge), aim),
        searched=True,
        alternatives={name: evaluate(model, other, slo) for name, other in others.items()},
        nearest=nearest,
    )


def cheapest(model: Model, slo: Slo, hedge: bool, *, roomy: bool = True) -> Ladder | None:
    """The fewest attempts with the least headroom; if `roomy`, the most headroom for those."""
    search = Search(model, slo, hedge)
    if (ladder := search.best("attempts")) is None:
        return None
    ceiling = search.attempts(ladder)
    low, high = 0, len(HEADROOMS) if roomy else 1
    trial = high - 1  # Most SLOs leave room for all of it.
    while trial > low:
        roomier = Search(model, slo, hedge, (HEADROOMS[0], HEADROOMS[trial]))
        if found := roomier.best("attempts", ceiling):
            low, search, ladder = trial, roomier, found
        else:
            high = trial
        trial = (low + high) // 2
    return search.rounded(ladder)


def _plan(model: Model, slo: Slo, policy: Policy, aim: Slo) -> Plan:
    verdict = evaluate(model, policy, slo, by_kind=True)
    quota = math.ceil(min(_retries_per_success(verdict) * QUOTA_MARGIN, 100) * 10) / 10
    if quota > DEFAULT_RETRY_QUOTA:
        verdict = replace(verdict, policy=replace(policy, retry_quota=quota))

    def misses(headroom: float) -> bool:
        return not meets(model.under_stress(headroom), policy, aim)

    headroom = None
    if aim and meets(model, policy, aim) and not misses(HEADROOMS[0]):
        headroom = HEADROOMS[bisect_left(HEADROOMS, True, lo=1, key=misses) - 1]
    silent = Kind("silent", 1, np.zeros(0), np.zeros(0), np.zeros(0, np.int64))
    outage = evaluate(Model([silent], model.backoff), policy, Slo())
    return Plan(
        **vars(verdict),
        model=model,
        slo=slo,
        searched=False,
        headroom=headroom,
        outage_attempts=outage.attempts_per_call,
        alternatives={},
        nearest=None,
    )


def _retries_per_success(verdict: Evaluation) -> float:
    # With no successes, no quota would help.
    return (verdict.attempts_per_call - 1) / verdict.success if verdict.success else 0.0


def _reachable(model: Model, slo: Slo, hedge: bool) -> bool:
    return Search(model, slo, hedge).best("any") is not None


def _most_success(model: Model, slo: Slo, wanted: float, hedge: bool) -> Slo:
    shares = [wanted, *(share for share in _SUCCESSES if share < wanted)]
    return _first_reachable(model, [replace(slo, success=share) for share in shares], hedge)


def _nearest(model: Model, slo: Slo, hedge: bool) -> Slo:
    """Take the lines one by one, and loosen each only as far as those before it demand.

    Success comes first, so that no calls are given up where more time would save them.
    """
    kept = _most_success(model, Slo(), slo.success or 0.0, hedge)

    def from_(limit: float) -> list[float]:
        return [limit, *(later for later in _LIMITS if limit < later <= LONGEST)]

    for rank, limit in slo.percentiles.items():
        looser = [replace(kept, percentiles={**kept.percentiles, rank: t}) for t in from_(limit)]
        kept = _first_reachable(model, looser, hedge)
    if slo.budget is not None:
        kept = _first_reachable(model, [replace(kept, budget=t) for t in from_(slo.budget)], hedge)
    return kept


def _first_reachable(model: Model, slos: Sequence[Slo], hedge: bool) -> Slo:
    """Of ever looser SLOs, the first that a ladder meets with headroom, or else the last."""
    if _reachable(model, slos[0], hedge):
        return slos[0]
    first = bisect_left(slos, True, lo=1, key=lambda slo: _reachable(model, slo, hedge))
    return slos[min(first, len(slos) - 1)]
