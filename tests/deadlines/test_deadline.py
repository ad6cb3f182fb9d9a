import asyncio
import pickle
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from looptime import patch_event_loop

from onbudget import DeadlineExceeded, deadline, detached, remaining
from onbudget.deadlines.timers import loop_timers

virtual = pytest.mark.looptime


@virtual
async def test_a_scope_only_shrinks():
    assert remaining() is None
    with deadline(timedelta(seconds=2)):
        with deadline(10):
            assert remaining() == pytest.approx(2)
        with deadline(1):
            await asyncio.sleep(0.25)
            assert remaining() == pytest.approx(0.75)
        assert remaining() == pytest.approx(1.75)
    assert remaining() is None


@pytest.mark.parametrize("seconds", [0, -1])
def test_zero_has_expired_and_is_not_unlimited(seconds):
    with deadline(seconds):
        assert remaining() == 0


@virtual
async def test_with_informs_and_async_with_interrupts(looptime):
    with deadline(1):
        await asyncio.sleep(2)
        assert remaining() == 0
    with pytest.raises(DeadlineExceeded, match="1 s budget") as caught:
        async with deadline(1):
            await asyncio.sleep(5)
    assert looptime == 3
    assert asyncio.current_task().cancelling() == 0
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@virtual
async def test_an_outer_deadline_interrupts_an_inner_block(looptime):
    with deadline(1), pytest.raises(DeadlineExceeded, match="1 s budget"):
        async with deadline(3):
            await asyncio.sleep(5)
    assert looptime == 1


@virtual
async def test_a_timeout_of_the_users_own_is_not_ours():
    with pytest.raises(TimeoutError) as caught:
        async with deadline(5), asyncio.timeout(1):
            await asyncio.sleep(2)
    assert not isinstance(caught.value, DeadlineExceeded)


@virtual
async def test_a_cancellation_at_the_deadline_is_not_swallowed():
    async def work():
        async with deadline(1):
            try:
                await asyncio.sleep(5)
            finally:
                asyncio.current_task().cancel()

    with pytest.raises(asyncio.CancelledError):
        await asyncio.create_task(work())


@virtual
async def test_a_detached_task_is_free_and_a_thread_is_not():
    async def later():
        await asyncio.sleep(5)
        return remaining()

    async with deadline(1):
        with detached():
            task = asyncio.create_task(later())
        assert 0 < await asyncio.to_thread(remaining) <= 1
    assert await task is None


@given(st.lists(st.tuples(st.integers(0, 50), st.booleans()), max_size=30))
def test_timers_fire_on_time_unless_cancelled(plan):
    async def run():
        timers, rung = loop_timers(), {}
        for index, (when, cancel) in enumerate(plan):
            timer = timers.schedule(when, lambda index=index: rung.update({index: timers.clock()}))
            if cancel:
                timers.cancel(timer)
        await asyncio.sleep(60)
        return rung

    with asyncio.Runner(loop_factory=lambda: patch_event_loop(asyncio.new_event_loop())) as runner:
        runner.get_loop().setup_looptime(start=0, _enabled=True)
        rung = runner.run(run())
    assert rung == pytest.approx({i: when for i, (when, cancel) in enumerate(plan) if not cancel})


async def test_cancelled_timers_do_not_pile_up_behind_a_live_one():
    timers = loop_timers()
    first = timers.schedule(timers.clock() + 100, print)
    for _ in range(20_000):
        timers.cancel(timers.schedule(timers.clock() + 200, print))
    assert len(timers._heap) < 2000
    timers.cancel(first)
