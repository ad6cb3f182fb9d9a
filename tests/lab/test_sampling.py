import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbudget.lab.faultserver import stratify
from onbudget.planner.scenario import Fault, LogNormal, Request, Scenario, SimulatedAttempt

TWO_KINDS = Scenario((Request("quick", 0.75, 0.25), Request("slow", 0.25, 1)), (Fault(0.1, 2),))


def test_every_history_gets_its_exact_share_and_a_call_keeps_its_kind():
    calls = stratify(TWO_KINDS, 4000, 2, random.Random(1))
    assert Counter(tuple(attempt.seconds for attempt in call) for call in calls) == {
        (0.25, 0.25): 2430,
        (0.25, 2.25): 270,
        (2.25, 0.25): 270,
        (2.25, 2.25): 30,
        (1, 1): 810,
        (1, 3): 90,
        (3, 1): 90,
        (3, 3): 10,
    }


def test_the_calls_are_shuffled():
    calls = stratify(TWO_KINDS, 4000, 1, random.Random(1))
    for start in range(0, 4000, 500):
        assert 80 < sum(call[0].seconds % 2 == 1 for call in calls[start : start + 500]) < 170


def test_a_share_of_less_than_one_call_is_right_on_average():
    rng = random.Random(1)
    seconds = Counter(stratify(TWO_KINDS, 1, 1, rng)[0][0].seconds for _ in range(4000))
    assert seconds == pytest.approx({0.25: 2700, 2.25: 300, 1: 900, 3: 100}, rel=0.25)


def test_faults_are_independent():
    faults = Fault(0.5, delay=1), Fault(0.2, error=True), Fault(0.1, status=503)
    calls = stratify(Scenario((Request("all", 1, 0.5),), faults), 1000, 1, random.Random(1))
    assert Counter(call[0] for call in calls) == {
        SimulatedAttempt(0.5): 360,
        SimulatedAttempt(1.5): 360,
        SimulatedAttempt(0, error=True): 100,
        SimulatedAttempt(1, error=True): 100,
        SimulatedAttempt(0, status=503): 40,
        SimulatedAttempt(1, status=503): 40,
    }


@given(st.integers(1, 60), st.integers(1, 5), st.lists(st.sampled_from([0, 0.3, 1]), max_size=4))
def test_every_call_has_an_outcome_for_every_attempt(count, attempts, rates):
    kinds = Request("a", 0.3, LogNormal(0.01, 0.1)), Request("b", 0.7, 1), Request("none", 0, 99)
    scenario = Scenario(kinds, tuple(Fault(rate, 1) for rate in rates))
    calls = stratify(scenario, count, attempts, random.Random(count))
    assert [len(call) for call in calls] == [attempts] * count
    assert all(rates.count(1) <= attempt.seconds < 99 for call in calls for attempt in call)
