import math
from statistics import NormalDist

import numpy as np
import pytest

from onbudget import ConfigError
from onbudget.planner import Slo, build_scenario, plan
from onbudget.planner.model import Kind, Model, Result
from onbudget.planner.planning import evaluate_ladder
from tests.planner.scenarios import QUICK_AND_SLOW


def scenario(latency, *faults, **top):
    return build_scenario({"requests": [{"latency": latency}], "faults": list(faults), **top})


@pytest.mark.parametrize(
    ("timeouts", "hedge", "success", "attempts", "percentiles", "feasible"),
    [
        ([0.666, 0.666], False, 0.7425, 1.325, [0.696, 1.332, 1.332], False),
        ([0.05, 1.1], False, 0.9675, 1.325, [0.08, 1.05, 1.15], False),
        ([0.05, 1.1, 1.1], False, 0.99675, 1.3575, [0.08, 1.05, 2.15], True),
        ([0.05, 1.1, 1.1], True, 0.99975, 1.335, [0.08, 1.0, 1.05], True),
    ],
)
def test_fixed_latencies_are_exact(timeouts, hedge, success, attempts, percentiles, feasible):
    given = plan(QUICK_AND_SLOW, timeouts=timeouts, hedge=hedge)
    assert (given.success, given.attempts_per_call) == (success, attempts)
    assert [given.percentiles[rank] for rank in (70, 95, 99)] == percentiles
    assert (given.feasible, given.error) == (feasible, (0, 0))


def test_each_kind_has_its_own_figures():
    quick, slow = plan(QUICK_AND_SLOW, timeouts=[0.05, 1.1]).kinds
    assert (quick.success, quick.attempts_per_call, quick.percentiles[95]) == (0.99, 1.1, 0.08)
    assert (slow.success, slow.attempts_per_call, slow.percentiles[50]) == (0.9, 2, 1.05)


def test_an_answer_exactly_at_the_rung_is_cut():
    assert plan(scenario("100ms"), timeouts=[0.1]).success == 0
    assert plan(scenario("100ms"), timeouts=[0.101]).success == 1


@pytest.mark.parametrize(("status", "success"), [(503, 0.99), (429, 0.99), (501, 0.9), (404, 0.9)])
def test_only_the_statuses_that_the_client_retries_get_another_attempt(status, success):
    flaky = scenario("10ms", {"rate": 0.1, "status": status})
    assert plan(flaky, timeouts=[1, 1]).success == success


def test_a_log_normal_is_within_its_stated_bound():
    given = plan(scenario({"median": "20ms", "p99": "200ms"}), timeouts=[60])
    share, seconds = given.error
    assert share == pytest.approx(0.001) and seconds == 0
    sigma = math.log(10) / NormalDist().inv_cdf(0.99)
    for rank, got in given.percentiles.items():
        true = 0.02 * math.exp(sigma * NormalDist().inv_cdf(rank / 100))
        assert true - 1e-6 <= got <= true * (1 + share) + 1e-6


def test_jitter_is_within_its_stated_bound():
    flaky = scenario("10ms", {"rate": 0.2, "error": True}, backoff="100ms")
    given = plan(flaky, timeouts=[1, 1])
    # A fifth of calls pause for 50 to 100 ms. Then four in five take 10 ms, and the rest fail.
    true = 0.05 + (0.75 * 0.05 + 0.8 * 0.01)
    assert true <= given.percentiles[95] <= true + given.error[1] < true + 0.002


def test_what_never_answers_is_cut_at_every_rung():
    hanging = Kind("hangs", 1, np.array([0.01]), np.array([0.5]), np.array([Result.SUCCESS]))
    given = evaluate_ladder(Model([hanging]), Slo(), [0.1, 0.2])
    assert (given.success, given.attempts_per_call, given.percentiles[95]) == (0.75, 1.5, 0.3)


def test_the_load_of_an_outage_stops_at_the_budget():
    assert plan(QUICK_AND_SLOW, timeouts=[1, 1, 1]).outage_attempts == 3
    assert plan(QUICK_AND_SLOW, timeouts=[1, 1, 1], slo="budget=1500ms").outage_attempts == 2


@pytest.mark.parametrize(
    ("timeouts", "hedge", "message"),
    [([1] * 11, False, "limit of 10"), ([1] * 7, True, "limit of 6"), ([math.inf], False, "hour")],
)
def test_an_absurd_ladder_is_refused(timeouts, hedge, message):
    with pytest.raises(ConfigError, match=message):
        plan(QUICK_AND_SLOW, timeouts=timeouts, hedge=hedge)
