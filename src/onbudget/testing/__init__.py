"""Test your own failure paths: inject a scenario's faults, on a clock that skips every wait."""

import asyncio
from collections.abc import Iterable

from onbudget import planner
from onbudget.durations import Duration, to_seconds
from onbudget.lab.drill import Drill, Finding, run_drill
from onbudget.planner.confidence import Interval
from onbudget.planner.scenario import ScenarioLike, scenario_of
from onbudget.testing.clock import virtual_time
from onbudget.testing.faults import FaultyApp, FaultyTransport, inject

__all__ = [
    "Drill",
    "FaultyApp",
    "FaultyTransport",
    "Finding",
    "Interval",
    "drill",
    "inject",
    "virtual_time",
]


def drill(
    scenario: ScenarioLike,
    *,
    timeouts: Iterable[Duration] | None = None,
    hedge: bool = False,
    rate: float = 200,
    duration: Duration = 30,
    seed: int | None = None,
) -> Drill:
    """`onbudget drill`: run the plan, or the ladder given, on real sockets and in real time."""
    scenario = scenario_of(scenario)
    plan = planner.plan(scenario, timeouts=timeouts, hedge=hedge)
    return asyncio.run(run_drill(scenario, plan, rate, to_seconds(duration, "duration"), seed))
