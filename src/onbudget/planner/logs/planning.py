"""The ladder for measured traffic, and what may be promised of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from onbudget.planner.confidence import lower_bound, share_needed, trials_needed
from onbudget.planner.evaluation import EPSILON, Evaluation, Objective, evaluate, policy_for
from onbudget.planner.logs.parsing.row import CUT, LEFT
from onbudget.planner.logs.repeats import Evidence, analyze_repeats
from onbudget.planner.logs.traffic import Observed, Traffic
from onbudget.planner.model import HEADROOMS, SLACK, Ending, Floats, Model
from onbudget.planner.planning import ASSUMED_SUCCESS, Plan, cheapest, evaluate_ladder
from onbudget.planner.search import MAX_RUNGS, Ladder
from onbudget.planner.slo import LONGEST, Slo

HEDGED_SHARES = (0.01, 0.02, 0.03, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5)
WELL_EXPLAINED = 0.9
MOST_LOAD_ON_HOPE = 2.0
MODEST_HEDGE = 0.1
LISTED_ROUTES = 12


class Step(NamedTuple):
    """One point on the trade-off between load and time."""

    cautious: Evaluation
    hopeful: Evaluation


@dataclass(frozen=True)
class Advice:
    """`plan` is the cautious reading, with `success` at its lower confidence bound. It and
    `hopeful` are `None` if there was neither an SLO nor a ladder to judge.

    Args:
        needed: How many calls it takes to vouch for the SLO, if the traffic has fewer.
        steps: One attempt, and then hedges that start ever sooner.
    """

    traffic: Traffic
    observed: Observed
    routes: dict[str, Observed]
    evidence: Evidence
    steps: Sequence[Step]
    plan: Plan | None = None
    hopeful: Evaluation | None = None
    needed: float | None = None

    @property
    def holds(self) -> bool:
        return self.plan is None or (self.plan.feasible and self.needed is None)

    @property
    def lower_bounds(self) -> int:
        rows = self.traffic.rows
        return int(rows["weight"][np.isin(rows["outcome"], (CUT, LEFT))].sum())

    def as_json(self) -> dict[str, Any]:
        evidence, planned = self.evidence, {}
        if self.plan and self.hopeful:
            planned = self.plan.as_json() | {
                "feasible": self.holds,
                "hopeful": self.hopeful.as_json(),
                "requests_needed": None if self.needed == math.inf else self.needed,
            }
            del planned["kinds"], planned["alternatives"], planned["nearest_slo"]
        return planned | {
            "observed": self.observed._asdict(),
            "formats": self.traffic.formats,
            "skipped": sum(self.traffic.skipped.values()),
            "skipped_by_reason": self.traffic.skipped,
            "lower_bounds": self.lower_bounds,
            "evidence": {
                "calls": evidence.calls,
                "repeats": evidence.repeats,
                "explained": round(evidence.explained, 4),
                "slow_again": None if evidence.again is None else round(evidence.again, 4),
                "set_aside": evidence.set_aside,
            },
            "routes": [{"route": name, **seen._asdict()} for name, seen in self.routes.items()],
            "trade_off": [
                step.cautious.as_json() | {"hopeful": step.hopeful.as_json()} for step in self.steps
            ],
        }


def plan_traffic(
    traffic: Traffic,
    slo: Slo | None = None,
    timeouts: Sequence[float] | None = None,
    hedge: bool = False,
    backoff: float = 0.0,
) -> Advice:
    """Find a ladder for `slo`, or judge `timeouts`. With neither, only describe the traffic."""
    slo, evidence = slo or Slo(), analyze_repeats(traffic, backoff)
    routes = traffic.busiest(LISTED_ROUTES)
    advice = Advice(traffic, traffic.observed(), routes, evidence, _steps(evidence, slo))
    if not (slo or timeouts):
        return advice
    searched = not timeouts
    if not timeouts:
        timeouts, hedge = _choose(evidence, slo, hedge)
    plan = evaluate_ladder(evidence.cautious, slo, timeouts, hedge)
    success = math.floor(lower_bound(plan.success, evidence.calls) * 1e7) / 1e7
    lines = tuple(
        line._replace(got=success, met=success >= line.wanted) if line.name == "success" else line
        for line in plan.lines
    )
    hopeful = evaluate(evidence.hopeful, plan.policy, slo)
    if slo.success is None:
        lines = _met_by_answers(evidence.cautious, plan, slo)
        hopeful = replace(hopeful, lines=_met_by_answers(evidence.hopeful, hopeful, slo))
    plan = replace(plan, success=success, lines=lines, searched=searched)
    shares = [slo.success or 0, *(rank / 100 for rank in slo.percentiles if rank < 100)]
    needed = trials_needed(max(shares))
    return replace(
        advice,
        plan=plan if plan.feasible else replace(plan, headroom=None),
        hopeful=hopeful,
        needed=needed if needed > evidence.calls else None,
    )


def _met_by_answers(model: Model, verdict: Evaluation, slo: Slo) -> tuple[Objective, ...]:
    """With no line on success, nothing else keeps quick failures from meeting a percentile."""
    kinds = [
        kind if (kind.endings == Ending.GOOD).any() else replace(kind, chances=0 * kind.chances)
        for kind in model.kinds
    ]
    answers = {f"p{rank:g}": rank / 100 - EPSILON for rank in slo.percentiles}
    return tuple(
        line._replace(met=line.met and verdict.success >= answers.get(line.name, 0))
        for line in evaluate(replace(model, kinds=kinds), verdict.policy, slo).lines
    )


def _choose(evidence: Evidence, slo: Slo, hedge: bool) -> tuple[list[float], bool]:
    """The rungs, and whether they are hedged."""
    patient = min(_outlasting(evidence.longest), slo.budget or LONGEST)
    known = evidence.explained >= WELL_EXPLAINED

    def in_seconds(ladder: Ladder, lose_none: bool) -> list[float]:
        *rungs, last = (rung / 1000 for rung in ladder)
        return [*rungs, max(last, patient) if lose_none else last]

    wanted = ASSUMED_SUCCESS if slo.success is None else slo.success
    if evidence.repeats and (to_vouch := share_needed(wanted, evidence.calls)) <= 1:
        for hedged in sorted({hedge, True}):
            if found := cheapest(evidence.cautious, replace(slo, success=to_vouch), hedged):
                return in_seconds(found, lose_none=not known), hedged

    # The evidence does not carry the SLO. So meet it if hope is right, and lose nothing if not.
    hopeful = evidence.hopeful
    stressed = hopeful.under_stress(HEADROOMS[0])

    # onbudget.toml refuses a first rung that uses up the total.
    first = min(patient, max(round((slo.budget or math.inf) - 0.001, 6), 0.001))

    def patiently(count: int) -> list[float]:
        return [first if count > 1 else patient, *[patient] * (count - 1)]

    def tries(count: int, goal: Slo) -> Evaluation:
        return evaluate(stressed, policy_for(hopeful, patiently(count), goal), goal)

    if tries(MAX_RUNGS, Slo()).success < wanted:  # The other lines may still be within reach.
        wanted = tries(3, Slo()).success * 0.999
    aim, counts = replace(slo, success=wanted), range(1 + hedge, MAX_RUNGS + 1)
    if plain := next((count for count in counts if tries(count, aim).feasible), None):
        return patiently(plain), hedge
    if found := cheapest(hopeful, aim, hedge=True):
        rungs = in_seconds(found, lose_none=True)
        load = evaluate(hopeful, policy_for(hopeful, rungs, aim, True), aim).attempts_per_call
        # Copies of every call may meet it on paper, and sink the dependency.
        if known or load <= MOST_LOAD_ON_HOPE:
            return rungs, True
    count = next((n for n in range(2, MAX_RUNGS) if tries(n, Slo(wanted)).feasible), MAX_RUNGS)
    return [min([*_hedge_starts(hopeful, [MODEST_HEDGE]), first]), *patiently(count)[1:]], True


def _outlasting(seconds: float) -> float:
    """A round timeout that lets an answer at `seconds` through, with all the headroom."""
    return _round_above(seconds * (1 + HEADROOMS[-1]) + SLACK)


def _round_above(seconds: float) -> float:
    ms = math.floor(seconds * 1000 + 1e-6) + 1
    step = 10 ** max(len(str(ms)) - 2, 0)
    return float(min(math.ceil(ms / step) * step / 1000, LONGEST))


def _hedge_starts(model: Model, shares: Sequence[float]) -> set[float]:
    """The times by which all but each of `shares` of the answers have come."""
    times, answered = answer_times(model)
    if not answered.any():
        return set()
    places = answered.searchsorted(answered[-1] * (1 - np.array(shares)) - 1e-9)
    return {_round_above(time) for time in times[places]}


def _steps(evidence: Evidence, slo: Slo) -> list[Step]:
    patient = _outlasting(evidence.longest)
    starts = sorted(_hedge_starts(evidence.hopeful, HEDGED_SHARES), reverse=True)
    ladders = [[patient], *([start, patient] for start in starts)]
    ranks = Slo(percentiles=slo.percentiles)
    policies = [policy_for(evidence.cautious, rungs, ranks, len(rungs) > 1) for rungs in ladders]
    return [
        Step(evaluate(evidence.cautious, policy, ranks), evaluate(evidence.hopeful, policy, ranks))
        for policy in policies
    ]


def answer_times(model: Model) -> tuple[Floats, Floats]:
    """The times at which a first attempt may end, in order, and the share answered by each."""
    times = np.concatenate([kind.seconds for kind in model.kinds])
    chances = np.concatenate(
        [kind.chances * kind.share * (kind.endings == Ending.GOOD) for kind in model.kinds]
    )
    order = times.argsort()
    return times[order], chances[order].cumsum()
