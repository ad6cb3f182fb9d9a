"""Run attempts side by side: the next starts at each rung, and the first good answer wins."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

from onbudget.client.work import AsyncWork, Setback, blame, give_up, judge, renew_until
from onbudget.core.alarms import TICK
from onbudget.core.attempt import Attempt
from onbudget.core.call import Call
from onbudget.core.deadline import current

T = TypeVar("T")

CLEAN_UP = 0.02
"""How long the answer waits for the losers to end. A slower one ends in the background."""

_lingering: set[asyncio.Task[None]] = set()


async def run_hedged(call: Call, work: AsyncWork[T], send: Callable[[Attempt], Awaitable[T]]) -> T:
    race = _Race(call, work, send)
    try:
        result = await race.run()
        await race.clear(keep=result)
    except BaseException:
        await race.clear(keep=None)
        raise
    return result


class _Race(Generic[T]):
    def __init__(
        self, call: Call, work: AsyncWork[T], send: Callable[[Attempt], Awaitable[T]]
    ) -> None:
        self._call, self._work, self._send = call, work, send
        self._tasks: list[asyncio.Task[T]] = []
        self._running: dict[asyncio.Task[T], Attempt] = {}
        self._rung = math.inf  # When the newest attempt has run long enough to get company.
        self._resume = call.started  # When an attempt that is paid for starts.
        self._last: Setback | None = None

    async def run(self) -> T:
        call = self._call
        while True:
            await self._launch(call.clock())
            now = call.clock()
            for task, attempt in list(self._running.items()):
                if call.is_due(attempt, now):
                    task.cancel()
                    self._lose(task, Setback(call.cut(attempt, now)))
            checks = [attempt.next_check(now) for attempt in self._running.values()]
            if not checks and self._resume == math.inf:
                return give_up(call, self._work, self._last)
            wait = min(*checks, self._rung, self._resume) - now
            if not checks:
                await asyncio.sleep(wait)
                continue
            await asyncio.wait(
                self._running,
                timeout=None if wait == math.inf else wait,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for task in [task for task in self._running if task.done()]:
                if self._won(task):
                    return task.result()

    async def _launch(self, now: float) -> None:
        call = self._call
        if now + TICK >= self._rung:
            self._rung = math.inf
            if call.follow(call.attempts[-1], now, now):
                self._resume = now
        if now + TICK < self._resume:
            return
        self._resume = math.inf
        if call.attempts and self._work.needs_renewal():
            if not await self._renew():
                return
            now = call.clock()
        if attempt := call.begin(now):
            context = contextvars.copy_context()
            context.run(current.set, attempt)
            task = asyncio.create_task(self._try(attempt), context=context)
            self._tasks.append(task)
            self._running[task] = attempt
            self._last = None
            assert call.policy.timeouts is not None
            self._rung = now + call.policy.timeouts[attempt.number - 1]
            self._end_all_at(attempt.latest)

    async def _renew(self) -> bool:
        """Whether the next attempt is ready. Its auth must not cost us an answer that is coming."""
        call = self._call
        end = min([call.ends, *(attempt.latest for attempt in self._running.values())])
        try:
            if await renew_until(self._work, end, self._running) or not self._running:
                return True
        except Exception:
            if not self._running:
                raise
        else:
            if call.clock() + TICK < end:  # An attempt has ended, and may have failed.
                self._resume = call.clock()
        return False

    async def _try(self, attempt: Attempt) -> T:
        return await self._send(attempt)

    def _won(self, task: asyncio.Task[T]) -> bool:
        attempt = self._running[task]
        overtaking = any(other.number < attempt.number for other in self._running.values())
        try:
            setback = judge(self._call, self._work, attempt, task.result(), overtaking=overtaking)
        except Exception as error:
            if (setback := blame(self._call, self._work, attempt, error)) is None:
                raise
        if setback is not None:
            self._lose(task, setback)
        return setback is None

    def _lose(self, task: asyncio.Task[T], setback: Setback) -> None:
        if self._running.pop(task) is self._call.attempts[-1]:
            self._last, self._rung = setback, math.inf
        if setback.pause is not None:
            self._resume = self._call.clock() + setback.pause
            self._end_all_at(self._call.ends)

    def _end_all_at(self, end: float) -> None:
        for attempt in self._running.values():
            attempt.at = attempt.latest = end

    async def clear(self, keep: object) -> None:
        """Cancel the losers, and close every result but the one that the caller gets."""
        for attempt in self._call.attempts:
            attempt.lift()
        if unfinished := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(unfinished, timeout=CLEAN_UP)
        for task in self._tasks:
            if task.done():
                await self._discard(task, keep)
            else:
                _lingering.add(closing := asyncio.create_task(self._discard(task, keep)))
                closing.add_done_callback(_lingering.discard)

    async def _discard(self, task: asyncio.Task[T], keep: object) -> None:
        if not task.done():
            await asyncio.wait([task])
        if not task.cancelled() and task.exception() is None and task.result() is not keep:
            await self._work.discard(task.result())
