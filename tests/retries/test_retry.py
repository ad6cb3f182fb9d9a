"""The rules of a call, through `@retry` on a virtual clock."""

import asyncio
import math
import threading
import time
from datetime import timedelta

import pytest

import onbudget
from onbudget import ConfigError, DeadlineExceeded, Policy, deadline, remaining, retry
from onbudget.retries import call

virtual = pytest.mark.looptime
HANG = 1e6


@pytest.fixture(autouse=True)
def no_jitter(monkeypatch):
    monkeypatch.setattr(call, "draw", lambda: 0.0)


def scripted(policy, *steps, **options):
    """A function whose attempts each wait some seconds, and then return or raise."""

    async def attempt():
        loop, number = asyncio.get_running_loop(), len(function.starts)
        function.starts.append(round(loop.time(), 6))
        function.limits.append(remaining())
        step = steps[min(number, len(steps) - 1)]
        wait, error = step if isinstance(step, tuple) else (step, None)
        try:
            await asyncio.sleep(wait)
        except asyncio.CancelledError:
            function.cancelled.append(number + 1)
            raise
        if error:
            raise error
        return number + 1

    function = retry(policy, **options)(attempt)
    function.starts, function.limits, function.cancelled = [], [], []
    return function


FAIL = (0, ConnectionError)


@virtual
async def test_three_attempts_with_doubling_backoff_and_no_sleep_after_the_last(looptime):
    function = scripted(Policy(), FAIL)
    with pytest.raises(ConnectionError) as caught:
        await function()
    assert function.starts == [0, 0.1, 0.3]
    assert looptime == 0.3
    assert "attempt 3: ConnectionError" in caught.value.__notes__[0]


@virtual
async def test_the_reference_case_says_what_each_attempt_met():
    function = scripted(Policy(timeouts=[0.3, 0.3], backoff=0.1), HANG)
    with deadline(0.684), pytest.raises(DeadlineExceeded) as caught:
        await function()
    assert str(caught.value).splitlines()[1:] == [
        "  attempt 1: no answer in 300 ms",
        "  attempt 2: no answer in 284 ms (all that was left)",
    ]
    assert "ran out of its 684 ms budget" in str(caught.value)
    assert (caught.value.limit, len(caught.value.attempts)) == ("budget", 2)


@virtual
async def test_the_last_rung_is_a_limit_and_inherits_nothing(looptime):
    function = scripted(Policy(timeouts=[1, 0.2], backoff=0), FAIL, HANG)
    with pytest.raises(DeadlineExceeded) as caught:
        await function()
    assert (looptime, caught.value.limit) == (0.2, "ladder")


@virtual
async def test_an_attempt_is_not_cut_when_the_budget_leaves_no_room_for_another():
    function = scripted(Policy(timeouts=[0.3, 0.3], backoff=0.1), 0.34)
    with deadline(0.35):
        assert await function() == 1


@virtual
async def test_a_failure_with_no_room_for_a_retry_is_raised_at_once(looptime):
    function = scripted(Policy(backoff=0.1), (0.02, ConnectionError))
    with deadline(0.1), pytest.raises(ConnectionError):
        await function()
    assert (looptime, len(function.starts)) == (0.02, 1)


@virtual
async def test_no_attempt_starts_without_time():
    for policy, budget in [(Policy(), 0), (Policy(total=0), 5)]:
        function = scripted(policy, 0)
        with deadline(budget), pytest.raises(DeadlineExceeded):
            await function()
        assert function.starts == []


@virtual
async def test_the_total_interrupts_and_a_written_rung_outlives_its_default(looptime):
    with pytest.raises(DeadlineExceeded, match="total of 5 s"):
        await scripted(Policy(), HANG)()
    assert looptime == 5
    assert await scripted(Policy(timeouts=[timedelta(seconds=6)]), 5.9)() == 1


@virtual
async def test_thousands_of_attempts():
    function = scripted(Policy(attempts=2000), FAIL)
    with pytest.raises(ConnectionError) as caught:
        await function()
    assert len(function.starts) == 2000
    assert len(caught.value.__notes__[0].splitlines()) < 20


@virtual
@pytest.mark.parametrize("error", [TypeError, KeyError, ValueError])
async def test_programming_errors_pass_straight_through(error):
    function = scripted(Policy(), (0, error))
    with pytest.raises(error):
        await function()
    assert len(function.starts) == 1


def test_an_interrupt_passes_straight_through():
    calls = []

    @retry(on=BaseException)
    def function():
        calls.append(1)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        function()
    assert calls == [1]


@virtual
async def test_on_takes_classes_or_a_predicate():
    for on in (KeyError, (OSError, KeyError), lambda error: error.args == ("again",)):
        assert await scripted(Policy(), (0, KeyError("again")), 0, on=on)() == 2


@virtual
async def test_a_timeout_of_the_users_own_stays_theirs():
    with pytest.raises(TimeoutError) as caught:
        await scripted(Policy(), (0, TimeoutError))()
    assert not isinstance(caught.value, DeadlineExceeded)


@virtual
@pytest.mark.parametrize("hedge", [False, True])
@pytest.mark.parametrize("when", [0, 0.5, 1, 1.05, 1.1, 1.5, 1.9])
async def test_a_cancellation_at_any_moment_gets_through_and_leaves_nothing(when, hedge):
    function = scripted(Policy(timeouts=[1, 1], hedge=hedge, max_concurrency=1), HANG)
    before = asyncio.all_tasks()
    task = asyncio.create_task(function())
    await asyncio.sleep(when)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert asyncio.all_tasks() == before
    with pytest.raises(DeadlineExceeded):  # And not PoolFull: its place was given back.
        await function()


@virtual
async def test_a_cancellation_whose_clean_up_fails_is_not_retried():
    runs = []

    @retry
    async def function():
        runs.append(1)
        try:
            await asyncio.sleep(1)
        finally:
            raise ConnectionError

    task = asyncio.create_task(function())
    await asyncio.sleep(0.5)
    task.cancel()
    await asyncio.gather(task, return_exceptions=True)
    assert runs == [1]


@virtual
async def test_the_happy_path_creates_no_task():
    before = asyncio.all_tasks()

    @retry(Policy(timeouts=[1, 1]))
    async def function():
        await asyncio.sleep(0.1)
        return asyncio.all_tasks()

    assert await function() == before


@virtual
async def test_nested_retries_do_not_multiply():
    inner = scripted(Policy(), FAIL)

    @retry
    async def outer():
        await inner()

    with pytest.raises(ConnectionError):
        await outer()
    assert len(inner.starts) == 3


@virtual
async def test_an_outer_rung_ends_an_inner_call_and_is_retried():
    inner = scripted(Policy(), HANG, 0)

    @retry(Policy(timeouts=[1, 1]), on=KeyError)
    async def outer():
        return await inner()

    assert await outer() == 2


@virtual
async def test_a_task_started_inside_an_attempt_does_not_keep_its_limit():
    async def later():
        await asyncio.sleep(9)
        return remaining()

    @retry(Policy(timeouts=[1]))
    async def function():
        return asyncio.create_task(later())

    assert await (await function()) is None


def test_a_sync_function_is_told_its_limit_and_runs_in_the_callers_thread(monkeypatch):
    now, seen = [0.0], []
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.__setitem__(0, now[0] + seconds))

    @retry(Policy(timeouts=[0.3, 0.5]))
    def query():
        seen.append((round(remaining(), 6), threading.get_ident()))
        time.sleep(remaining() if len(seen) == 1 else 9)
        if len(seen) == 1:
            raise TimeoutError
        return "late, but not abandoned"

    assert query() == "late, but not abandoned"
    assert seen == [(0.3, threading.get_ident()), (0.5, threading.get_ident())]


def test_what_cannot_be_retried_is_refused():
    def generator():
        yield

    hedged = Policy(timeouts=[1, 1], hedge=True)
    with pytest.raises(ConfigError, match="sync code cannot"):
        retry(hedged)(print)
    with pytest.raises(ConfigError, match="sync code cannot"):
        onbudget.Client(policy=hedged)
    with pytest.raises(ConfigError, match="generator"):
        retry(generator)
    with pytest.raises(ConfigError, match="exception class"):
        retry(on="timeouts")
    with pytest.raises(TypeError, match="returns a coroutine"):
        retry(lambda: asyncio.sleep(0))()


class TestHedging:
    policy = Policy(timeouts=[0.05, 1.1, 1.1], hedge=True)

    @virtual
    async def test_the_first_answer_wins_and_the_losers_are_cancelled(self, looptime):
        function = scripted(self.policy, 1)
        assert await function() == 1
        assert (looptime, function.starts, function.cancelled) == (1, [0, 0.05], [2])

    @virtual
    async def test_a_quick_error_never_beats_an_answer_that_is_coming(self):
        function = scripted(self.policy, 1, FAIL)
        assert await function() == 1
        assert function.starts == [0, 0.05, 0.25]

    @virtual
    async def test_all_end_with_the_ladder(self, looptime):
        function = scripted(self.policy, HANG)
        with pytest.raises(DeadlineExceeded):
            await function()
        assert (looptime, sorted(function.cancelled)) == (2.25, [1, 2, 3])
        assert function.limits[0] == pytest.approx(2.25)

    @virtual
    async def test_it_fails_as_soon_as_all_have(self, looptime):
        with pytest.raises(ConnectionError):
            await scripted(self.policy, FAIL)()
        assert looptime == 0.3

    @virtual
    async def test_a_programming_error_ends_the_race(self):
        function = scripted(self.policy, HANG, (0, TypeError))
        with pytest.raises(TypeError):
            await function()
        assert function.cancelled == [1]


async def offer(function, rate, seconds):
    """Call at a steady rate. Returns each call's result or error."""
    tasks = []
    for _ in range(round(rate * seconds)):
        tasks.append(asyncio.create_task(function()))
        await asyncio.sleep(1 / rate)
    return await asyncio.gather(*tasks, return_exceptions=True)


class TestOutages:
    @virtual
    @pytest.mark.parametrize("breaker", [True, False])
    @pytest.mark.parametrize("hedge", [True, False])
    @pytest.mark.parametrize("outage", [FAIL, HANG])
    async def test_retries_do_not_feed_one(self, outage, hedge, breaker):
        policy = Policy(timeouts=[0.3, 0.3, 0.3], hedge=hedge, breaker=breaker)
        function = scripted(policy, *[0] * 300, outage)
        await offer(function, 200, 1.5)
        await offer(function, 200, 10)
        assert len(function.starts) - 300 <= 1.1 * 2000

    @virtual
    async def test_with_the_quota_empty_an_attempt_keeps_waiting(self):
        function = scripted(Policy(timeouts=[0.05, 1], retry_quota=0), 0.5)
        await asyncio.gather(*(function() for _ in range(100)))
        assert len(function.starts) == 120
        assert len(function.cancelled) == 20

    @virtual
    async def test_successes_pay_for_a_third_more_attempts(self):
        function = scripted(Policy(backoff=0), *[FAIL, 0, 0, 0] * 400)
        assert all([await function() for _ in range(1000)])

    @virtual
    async def test_a_rare_caller_gets_its_retries_back(self):
        function = scripted(Policy(), FAIL)
        await offer(function, 100, 0.4)
        await asyncio.sleep(60)
        function.starts.clear()
        await offer(function, 1, 1)
        assert len(function.starts) == 3

    @virtual
    async def test_the_breaker_fails_fast_probes_sparingly_and_recovers(self):
        state = {"wait": 0, "down": True, "attempts": 0}

        @retry(Policy(total=30))
        async def function():
            state["attempts"] += 1
            await asyncio.sleep(state["wait"])
            if state["down"]:
                raise ConnectionError

        assert isinstance((await offer(function, 100, 3))[-1], onbudget.CircuitOpen)

        state.update(wait=HANG, attempts=0)  # Probes that hang, and are then cancelled.
        tasks = []
        for _ in range(300):
            tasks.append(asyncio.create_task(function()))
            await asyncio.sleep(0.01)
        assert 2 <= state["attempts"] <= 4
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

        state.update(wait=0, down=False)
        assert (await offer(function, 100, 2))[101:] == [None] * 99

    @virtual
    async def test_the_breaker_counts_calls_and_not_attempts(self):
        function = scripted(Policy(attempts=200, retry_quota=math.inf, backoff=0), *[FAIL] * 199, 0)
        assert await function() == 200

    @virtual
    async def test_quick_failures_do_not_shut_out_a_slow_healthy_half(self):
        @retry(Policy())
        async def function(turns=iter(range(10**6))):  # noqa: B008
            if next(turns) % 2:
                raise ConnectionError
            await asyncio.sleep(1.5)

        results = await offer(function, 400, 4)
        assert not any(isinstance(result, onbudget.CircuitOpen) for result in results)

    @virtual
    async def test_a_callers_short_deadline_is_not_held_against_the_dependency(self):
        function = scripted(Policy(), 0.1)
        for _ in range(200):
            with deadline(0.05), pytest.raises(DeadlineExceeded):
                await function()
        assert await function()

    @virtual
    async def test_a_cap_on_concurrency(self):
        function = scripted(Policy(max_concurrency=2), 1)
        results = await asyncio.gather(*(function() for _ in range(3)), return_exceptions=True)
        assert results[:2] == [1, 2]
        assert isinstance(results[2], onbudget.PoolFull)
