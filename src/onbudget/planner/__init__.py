"""Compute a ladder of timeouts from latencies and an SLO."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from onbudget.durations import Duration
from onbudget.planner.scenario import (
    Scenario,
    ScenarioLike,
    build_scenario,
    load_scenario,
    scenario_of,
)
from onbudget.planner.slo import Slo, parse_slo

if TYPE_CHECKING:
    from onbudget.planner.planning import Plan

__all__ = ["Scenario", "Slo", "build_scenario", "load_scenario", "plan"]


def plan(
    scenario: ScenarioLike,
    *,
    slo: Slo | str | None = None,
    timeouts: Iterable[Duration] | None = None,
    hedge: bool = False,
) -> Plan:
    """Find the cheapest ladder that meets the SLO, or judge the one given.

    Args:
        scenario: A scenario, a table in the shape of its file, or the path of that.
        slo: Such as "success=99%,p95=300ms", in place of the scenario's own.
        timeouts: A ladder to judge.
        hedge: Start each attempt beside the one before, instead of cutting that.
    """
    # Imported here, so that injecting a scenario's faults does not load NumPy.
    from onbudget.planner.model import model_of
    from onbudget.planner.planning import evaluate_ladder, find_plan

    scenario = scenario_of(scenario)
    if not isinstance(slo, Slo):
        slo = scenario.slo if slo is None else parse_slo(slo, "slo")
    if timeouts is None:
        return find_plan(model_of(scenario), slo, hedge)
    return evaluate_ladder(model_of(scenario), slo, timeouts, hedge)
