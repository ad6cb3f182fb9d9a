import asyncio
import random

import pytest

from onbudget.lab.load import open_loop, percentile, poisson, steady


@pytest.mark.looptime
async def test_calls_start_when_due_however_slow_the_earlier_ones_are():
    async def call(number):
        await asyncio.sleep(10 - number)
        return number

    ended = []
    results = await open_loop(call, steady(2, 2), ended.append)
    assert [(o.due, o.seconds, o.result) for o in results] == [
        (0, 10, 0),
        (0.5, 9, 1),
        (1, 8, 2),
        (1.5, 7, 3),
    ]
    assert ended == results[::-1]


@pytest.mark.looptime
async def test_a_call_that_starts_late_is_timed_from_when_it_was_due():
    results = await open_loop(lambda _: asyncio.sleep(1), [5, 2])
    assert (results[1].late, results[1].seconds) == (3, 4)


@pytest.mark.looptime
async def test_an_error_is_a_result():
    async def call(number):
        return 1 / number

    first, second = await open_loop(call, steady(1, 2))
    assert isinstance(first.result, ZeroDivisionError)
    assert second.result == 1


def test_poisson_arrivals_keep_the_rate():
    arrivals = list(poisson(1000, 10, random.Random(1)))
    assert arrivals == sorted(arrivals) and arrivals[-1] < 10
    assert len(arrivals) == pytest.approx(10_000, rel=0.03)


def test_percentiles_are_nearest_rank():
    values = range(1000, 0, -1)
    assert [percentile(values, rank) for rank in (0.01, 70, 99.9, 100)] == [1, 700, 999, 1000]
