"""Many timers on top of one timer of the event loop.

Nearly every timer is cancelled before it fires, and one of the loop's own timers would add a
quarter to the cost of a call. So ours wait in a heap, and only the earliest uses the loop's.
"""

import asyncio
import contextvars
import itertools
import math
import threading
import time
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from typing import Any, TypeAlias

Clock: TypeAlias = Callable[[], float]
Timer: TypeAlias = list[Any]  # [when, order, callback or None], so that the heap compares in C

EPSILON = 1e-6
"""Times that are closer than this count as equal, because sums of floats are not exact."""


class Timers:
    """The timers of one event loop, and the clock that they follow."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        # A test may give asyncio's loop a virtual clock. uvloop's clock stops while code runs.
        self.clock: Clock = loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.monotonic
        self._heap: list[Timer] = []
        self._order = itertools.count()
        self._handle: asyncio.TimerHandle | None = None
        self._wakes_at = math.inf
        self._sweep_at = 1024

    def schedule(self, when: float, callback: Callable[[], object]) -> Timer:
        timer = [when, next(self._order), callback]
        heappush(self._heap, timer)
        if when < self._wakes_at:
            self._wake_at(when)
        return timer

    def cancel(self, timer: Timer) -> None:
        timer[2] = None
        heap = self._heap
        if heap and heap[-1] is timer:
            heap.pop()
        while heap and heap[0][2] is None:
            heappop(heap)
        if len(heap) > self._sweep_at:
            heap[:] = [waiting for waiting in heap if waiting[2] is not None]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + 1024

    def _wake_at(self, when: float) -> None:
        if self._handle is not None:
            self._handle.cancel()
        self._wakes_at = when
        # An empty context, so that the handle does not keep one request's variables alive.
        self._handle = self.loop.call_later(
            when - self.clock(), self._wake, context=contextvars.Context()
        )

    def _wake(self) -> None:
        heap, now = self._heap, self.clock() + EPSILON
        while heap and heap[0][0] <= now:
            # One iteration later, so that a response which arrived in this one wins the tie.
            self.loop.call_soon(_fire, heappop(heap))
        self._handle, self._wakes_at = None, math.inf
        if heap and heap[0][0] < math.inf:
            self._wake_at(heap[0][0])


def _fire(timer: Timer) -> None:
    if timer[2] is not None:
        timer[2]()


_local = threading.local()


def loop_timers() -> Timers:
    """The timers of the running loop."""
    loop = asyncio.get_running_loop()
    timers: Timers | None = getattr(_local, "timers", None)
    if timers is None or timers.loop is not loop:
        timers = _local.timers = Timers(loop)
    return timers


def clock() -> Clock:
    """The running loop's clock, or the system's if no loop is running."""
    try:
        return loop_timers().clock
    except RuntimeError:
        return time.monotonic
