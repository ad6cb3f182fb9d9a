"""`on_attempt=` and `retry_if=` on `@retry`, on a virtual clock."""

import asyncio

import pytest

from onbudget import DeadlineExceeded, Policy, retry
from onbudget.deadlines.timers import clock
from onbudget.retries.call import Call
from onbudget.retries.dependency import Dependency
from tests.retries.test_retry import FAIL, HANG, no_jitter, scripted  # noqa: F401

pytestmark = pytest.mark.looptime


async def test_a_record_arrives_before_the_pause_that_follows_it():
    seen = []
    function = scripted(Policy(), FAIL, 0.5, on_attempt=lambda each: seen.append((clock()(), each)))
    await function()
    assert [(at, each.outcome, each.reason, each.pause) for at, each in seen] == [
        (0, "failed", "ConnectionError", 0.1),
        (0.6, "answered", None, None),
    ]
    assert (seen[1][1].start, seen[1][1].duration, seen[1][1].method) == (0.1, 0.5, None)


async def test_losers_and_cancelled_attempts_are_reported_once():
    seen = []
    await scripted(Policy(timeouts=[1, 5], hedge=True), HANG, 1, on_attempt=seen.append)()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(scripted(Policy(), HANG, on_attempt=seen.append)(), 1)
    assert [(each.number, each.outcome, each.duration) for each in seen] == [
        *((1, "interrupted", 2), (2, "answered", 1), (1, "interrupted", 1))
    ]


@pytest.mark.parametrize("policy", [Policy(), Policy(timeouts=[1, 1, 1], hedge=True)])
async def test_a_rejected_result_is_retried(policy):
    assert await scripted(policy, 0, retry_if=lambda number: number < 2)() == 2
    assert await scripted(policy, 0, retry_if=lambda number: True)() == 3


async def test_none_is_a_result_like_any_other():
    results = []

    @retry(Policy(backoff=0), retry_if=lambda result: result is None)
    def lookup():
        results.append(None)

    assert (lookup(), len(results)) == (None, 3)


async def test_a_slow_retry_if_cannot_outlast_the_total(looptime):
    with pytest.raises(DeadlineExceeded):
        await scripted(Policy(total=2), 0, retry_if=lambda _: asyncio.sleep(HANG))()
    assert looptime == 2


async def test_asking_whether_an_attempt_is_due_changes_nothing():
    policy = Policy(timeouts=[1, 1])
    call = Call(policy, dependency := Dependency("shop", policy), lambda: 0.0)
    attempt = call.begin(0.0)
    before = repr(attempt), dependency.quota.balance(1.0)
    assert (attempt.is_due(0.5), attempt.is_due(1.0)) == (False, True)
    assert (repr(attempt), dependency.quota.balance(1.0)) == before
    assert call.prepare_cut(attempt, 1.0) and call.prepare_cut(attempt, 1.0)
    assert dependency.quota.balance(1.0) == before[1] - 1
