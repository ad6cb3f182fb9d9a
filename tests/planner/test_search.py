import itertools
import math
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onbudget.planner import Slo, build_scenario, plan
from onbudget.planner.evaluation import evaluate, shortfalls
from onbudget.planner.evaluators import evaluator_for
from onbudget.planner.model import Kind, Model, model_of
from onbudget.planner.outcome_table import FINE, OutcomeTable
from onbudget.planner.planning import find_plan
from tests.planner.scenarios import EXAMPLES, QUICK_AND_SLOW, random_scenario


def test_it_finds_a_ladder_cheaper_than_the_usual_one_and_lists_the_alternatives():
    found = plan(QUICK_AND_SLOW)
    assert found.feasible
    assert (found.timeouts, found.attempts_per_call, found.headroom) == ((0.06, 4.6), 1.325, 0.5)
    single, shortest, hedged = (found.alternatives[k] for k in ("single", "shortest", "hedged"))
    assert not single.feasible and len(set(single.timeouts)) == 1
    assert shortest.feasible and shortest.timeouts == (0.04, 1.1, 1.1)
    assert hedged.feasible and hedged.policy.hedge
    assert hedged.percentiles[99] < shortest.percentiles[99] < found.percentiles[99]


def test_a_budget_brings_the_usual_three_rungs():
    found = plan(QUICK_AND_SLOW, slo=replace(QUICK_AND_SLOW.slo, budget=2.5))
    assert (found.timeouts, found.attempts_per_call) == ((0.05, 1.21, 1.21), 1.3575)
    assert (found.policy.total, found.headroom) == (2.5, 0.2)


def test_a_quick_failure_may_be_the_answer():
    scenario = build_scenario(
        {"requests": [{"latency": "20ms"}], "faults": [{"rate": 0.1, "delay": "1s"}]}
    )
    found = plan(scenario, slo="success=85%,p95=200ms")
    assert (found.timeouts, found.success, found.attempts_per_call) == ((0.04,), 0.9, 1)


def test_an_slo_without_success_is_not_met_by_failing_every_call():
    assert plan(QUICK_AND_SLOW, slo="p95=2s").success >= 0.99
    assert plan(QUICK_AND_SLOW, slo="p95=500ms").success > 0.74


def test_an_slo_with_no_room_for_headroom_is_met_and_says_so():
    found = plan(QUICK_AND_SLOW, slo="success=99%,p95=1040ms")
    assert found.feasible and found.headroom is None and found.nearest is None


@pytest.mark.parametrize(
    ("slo", "nearest"),
    [
        ("success=99%,p70=200ms,p95=500ms", "success=99%,p70=200ms,p95=1100ms"),
        ("success=99%,budget=500ms", "success=99%,budget=2200ms"),
    ],
)
def test_the_nearest_slo_can_be_met(slo, nearest):
    found = plan(QUICK_AND_SLOW, slo=slo)
    assert not found.feasible and str(found.nearest) == nearest
    again = plan(QUICK_AND_SLOW, slo=nearest)
    assert again.feasible and again.headroom and again.timeouts == found.timeouts


@pytest.mark.parametrize("hedge", [False, True])
@pytest.mark.parametrize("fault", [{"error": True}, {"status": 501}])
def test_a_dependency_that_always_fails(fault, hedge):
    scenario = build_scenario({"requests": [{"latency": "0ms"}], "faults": [{"rate": 1, **fault}]})
    found = plan(scenario, slo="success=99%,p95=100ms", hedge=hedge)
    assert (found.feasible, found.success, found.nearest.success) == (False, 0, 0)


@pytest.mark.parametrize("hedge", [False, True])
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.stem)
def test_every_example_has_a_plan_with_headroom(path, hedge):
    found = plan(path, hedge=hedge)
    assert found.feasible and found.headroom
    assert evaluate(found.model.under_stress(found.headroom), found.policy, found.slo).feasible


def brute_force(model, slo, hedge, timeouts, most):
    """The fewest attempts per call of all the ladders made of `timeouts`."""
    table = OutcomeTable([model, model.under_stress(0.05)], FINE)
    budget = math.inf if slo.budget is None else slo.budget * 1e6
    fewest = math.inf
    for length in range(1 + hedge, most + 1):
        ladders = np.array(list(itertools.product(timeouts, repeat=length)), float)
        evaluator = evaluator_for(table, ladders * 1000, budget, hedge)
        met = shortfalls(evaluator, slo).max(axis=(0, 2)) == 0
        met &= (ladders[:, 0] * 1000 < budget) | (length == 1)
        if not model.rounding:
            ends = [ladders[:, first:].cumsum(axis=1) for first in range(length)]
            for kind in model.kinds:
                for time in kind.seconds[kind.results != 1] * 1000:
                    gaps = np.hstack(ends if hedge else [ladders]) - time
                    met &= ~((gaps >= 0) & (gaps < 5)).any(axis=1)
        fewest = min(fewest, (sum(evaluator.reached) @ table.shares)[met, 0].min(initial=math.inf))
    return fewest


def random_slo(rng):
    ranks = sorted(rng.sample([50, 70, 90, 95, 99], rng.randint(1, 2)))
    limits = sorted(rng.randrange(50, 500) / 1000 for _ in ranks)
    budget = rng.choice([None, None, rng.randrange(200, 800) / 1000])
    return Slo(rng.choice([0.8, 0.95, 0.99]), dict(zip(ranks, limits, strict=True)), budget)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 10**6), st.booleans())
def test_no_ladder_on_a_grid_beats_the_search(seed, hedge):
    rng = random.Random(seed)
    model, slo = model_of(random_scenario(rng)), random_slo(rng)
    grid = np.geomspace(12, 700, 18).round()
    fewest = brute_force(model, slo, hedge, grid, most=3)
    found = find_plan(model, slo, hedge, alternatives=False)
    if found.nearest is None and found.headroom:
        assert found.feasible
        assert evaluate(model.under_stress(0.05), found.policy, slo).feasible
        assert found.attempts_per_call <= fewest + 1e-9
    else:
        assert fewest == math.inf


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_the_best_cluster_of_measured_latencies(seed):
    rng = np.random.default_rng(seed)
    kinds = []
    for share, median in ((0.7, 0.02), (0.2, 0.15), (0.1, 0.6)):
        times = rng.lognormal(math.log(median), 0.2, 200) + 1.5 * (rng.random(200) < 0.08)
        kinds.append(Kind(str(median), share, times, np.full(200, 1 / 200), np.zeros(200, int)))
    model, slo = Model(kinds, rounding=0.01), Slo(0.995, {85: 0.5, 97: 1.6})
    fewest = brute_force(model, slo, False, np.geomspace(20, 3000, 30).round(), most=3)
    found = find_plan(model, slo, alternatives=False)
    assert found.feasible and found.attempts_per_call <= fewest + 0.003 < 2
