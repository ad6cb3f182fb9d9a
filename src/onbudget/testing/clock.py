"""A clock that stands still while code runs, and jumps over every wait."""

import asyncio
import math
import time
from asyncio.selector_events import BaseSelectorEventLoop
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from unittest.mock import patch

from onbudget.deadlines import threads
from onbudget.private_names import require

_monotonic, _sleep = time.monotonic, time.sleep
_inside = ContextVar("onbudget.virtual_time", default=False)


class _Clock:
    running = False
    now = 0.0

    def monotonic(self) -> float:
        return self.now if self.running else _monotonic()

    def sleep(self, seconds: float) -> None:
        # A background thread that sleeps in a loop would make the clock race ahead.
        if self.running and _inside.get() and seconds >= 0:
            self.now += seconds
        else:
            _sleep(seconds)

    def run_once(self, loop: Any) -> None:
        """One iteration of an event loop, which skips to the next timer if it has nothing to do."""
        if loop._scheduled and not loop._ready:
            waiting = bool(threads.loop_jobs and threads.loop_jobs.get(loop))
            events = loop._selector.select(0.001 if waiting else 0)
            if not (waiting or events or loop._ready or loop._scheduled[0].cancelled()):
                self.now = max(self.now, math.nextafter(loop._scheduled[0].when(), math.inf))
            loop.call_soon(int)  # Otherwise the loop would now wait in real time.
        asyncio.BaseEventLoop._run_once(loop)  # type: ignore[attr-defined]


_clock = _Clock()


@contextmanager
def virtual_time() -> Iterator[Callable[[], float]]:
    """Make waits take no real time, in sync code and on asyncio's own event loop.

    It yields a function that returns the seconds since the block began.
    """
    loop = None
    with suppress(RuntimeError):
        loop = asyncio.get_running_loop()
    if not isinstance(loop, BaseSelectorEventLoop | None):
        raise RuntimeError(f"virtual_time() needs asyncio's selector event loop, not {loop!r}.")
    if _clock.running:
        raise RuntimeError("virtual_time() is already in use.")
    # asyncio has no public way to see that a loop is idle, or to move its timers.
    with closing(asyncio.SelectorEventLoop()) as sample:
        timer = sample.call_later(1, int)
        require("Python", (sample, "_run_once _scheduled _ready _selector"), (timer, "_when"))
    threads.install_hooks()
    # Go on from the end of the last block, because a rate limit or a breaker may remember it.
    _clock.now = start = float(math.ceil(max(_clock.now, _monotonic())))
    _clock.running = True
    _move_timers(loop, start - _monotonic())
    end: float | None = None
    token = _inside.set(True)
    try:
        with (
            patch.multiple(time, monotonic=_clock.monotonic, sleep=_clock.sleep),
            patch.object(BaseSelectorEventLoop, "_run_once", lambda loop: _clock.run_once(loop)),
            patch.object(threads, "loop_jobs", {}),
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
