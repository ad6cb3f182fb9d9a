import math
import random

import pytest

from onbudget.planner import confidence


@pytest.mark.parametrize(("hits", "count"), [(1, 10), (5, 10), (97, 100), (299, 300)])
def test_a_share_has_the_exact_binomial_bounds(hits, count):
    def chance_of(counts, share):
        return sum(math.comb(count, k) * share**k * (1 - share) ** (count - k) for k in counts)

    value, low, high = confidence.share_interval(hits, count)
    assert value == hits / count
    assert chance_of(range(hits, count + 1), low) == pytest.approx(0.005, rel=1e-3)
    assert chance_of(range(hits + 1), high) == pytest.approx(0.005, rel=1e-3)


def test_no_failure_does_not_prove_that_there_are_none():
    assert confidence.share_interval(6000, 6000) == pytest.approx((1, 0.005 ** (1 / 6000), 1))
    assert confidence.share_interval(0, 50) == pytest.approx((0, 0, 1 - 0.005 ** (1 / 50)))


def test_a_percentile_interval_holds_the_truth_99_times_in_100():
    rng = random.Random(1)
    estimates = [
        confidence.percentile_interval([rng.random() for _ in range(300)], 95) for _ in range(1000)
    ]
    assert 985 <= sum(low <= 0.95 <= high for _, low, high in estimates) < 1000


def test_too_few_calls_put_no_upper_bound_on_a_percentile():
    assert confidence.percentile_interval(range(1, 101), 99.9) == (100, 99, math.inf)
    assert confidence.percentile_interval([1, 2], 100) == (2, 2, math.inf)
