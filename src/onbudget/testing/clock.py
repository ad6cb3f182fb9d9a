"""A clock that stands still while code runs, and jumps over every wait."""

import asyncio
import math
import threading
import time
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from onbudget.deadlines.threads import waits_for_thread

_monotonic, _sleep = time.monotonic, time.sleep
_loop_class: Any = BaseSelectorEventLoop
_inside = ContextVar("onbudget.virtual_time", default=False)


class _Clock:
    def __init__(self) -> None:
        self.running = False
        self.now = 0.0
        self.jobs: set[asyncio.Future[Any]] = set()

    def monotonic(self) -> float:
        return self.now if self.running else _monotonic()

    def sleep(self, seconds: float) -> None:
        # A background thread that sleeps in a loop would send the clock racing.
        if self.running and _inside.get() and seconds >= 0:
            self.now += seconds
        else:
            _sleep(seconds)

    def turn(self, loop: Any) -> None:
        """One turn of an event loop, which skips to the next timer if it has nothing to do."""
        if loop._scheduled and not loop._ready:
            waiting = bool(self.jobs) or (
                threading.active_count() > 1 and any(map(waits_for_thread, asyncio.all_tasks(loop)))
            )
            heard = loop._selector.select(0.001 if waiting else 0)
            if not (waiting or heard or loop._ready or loop._scheduled[0].cancelled()):
                self.now = max(self.now, math.nextafter(loop._scheduled[0].when(), math.inf))
            loop.call_soon(int)  # Or the loop would go on to wait in earnest.
        asyncio.BaseEventLoop._run_once(loop)  # type: ignore[attr-defined]

    def hand_to_thread(self, loop: Any, *job: Any) -> asyncio.Future[Any]:
        self.jobs.add(future := asyncio.BaseEventLoop.run_in_executor(loop, *job))
        future.add_done_callback(self.jobs.discard)
        return future


_clock = _Clock()


@contextmanager
def virtual_time() -> Iterator[Callable[[], float]]:
    """Make waits take no real time, in sync code and on asyncio's own event loop.

    It gives a function that returns the seconds since the block began.
    """
    loop = None
    with suppress(RuntimeError):
        loop = asyncio.get_running_loop()
    if not isinstance(loop, BaseSelectorEventLoop | None):
        raise RuntimeError(f"virtual_time() needs asyncio's selector event loop, not {loop!r}.")
    if _clock.running:
        raise RuntimeError("virtual_time() is in force already.")
    # From where the last block ended, since a rate limit or a breaker may remember that time.
    _clock.now = start = float(math.ceil(max(_clock.now, _monotonic())))
    _clock.running, _clock.jobs = True, set()
    _move_timers(loop, start - _monotonic())
    end: float | None = None
    token = _inside.set(True)
    try:
        with (
            patch.multiple(time, monotonic=_clock.monotonic, sleep=_clock.sleep),
            patch.object(_loop_class, "_run_once", lambda loop: _clock.turn(loop)),
            patch.object(_loop_class, "run_in_executor", lambda *a: _clock.hand_to_thread(*a)),
        ):
            yield lambda: round((end or _clock.now) - start, 6)
    finally:
        _clock.running, end = False, _clock.now
        _move_timers(loop, _monotonic() - end)
        _inside.reset(token)


def _move_timers(loop: Any, seconds: float) -> None:
    """When the loop changes clocks, each timer keeps the time that it had left."""
    for timer in loop._scheduled if loop else ():
        timer._when += seconds
