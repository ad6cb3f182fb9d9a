"""Many alarms on one timer of the event loop.

Nearly every alarm is cancelled before it rings, and a timer of the loop's own costs more than
all the rest of a successful call. So alarms wait in a heap, and only the earliest has a timer.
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
Alarm: TypeAlias = list[Any]  # [when, order, callback or None], so that the heap compares in C

TICK = 1e-6
"""Instants closer than this are the same instant: sums of floats are not exact."""


class Alarms:
    """The alarms of one event loop, and the clock that they follow."""

    __slots__ = ("_due", "_heap", "_order", "_sweep_at", "_timer", "clock", "loop")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        # A test may give asyncio's loop a virtual clock. uvloop's stands still while code runs.
        self.clock: Clock = loop.time if isinstance(loop, asyncio.BaseEventLoop) else time.monotonic
        self._heap: list[Alarm] = []
        self._order = itertools.count()
        self._timer: asyncio.TimerHandle | None = None
        self._due = math.inf
        self._sweep_at = 1024

    def set(self, when: float, callback: Callable[[], object]) -> Alarm:
        alarm = [when, next(self._order), callback]
        heappush(self._heap, alarm)
        if when < self._due:
            self._wind(when)
        return alarm

    def cancel(self, alarm: Alarm) -> None:
        alarm[2] = None
        heap = self._heap
        while heap and heap[0][2] is None:
            heappop(heap)
        if len(heap) > self._sweep_at:
            heap[:] = [waiting for waiting in heap if waiting[2] is not None]
            heapify(heap)
            self._sweep_at = 2 * len(heap) + 1024

    def _wind(self, when: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = when
        # An empty context, or the timer would keep one request's variables alive.
        self._timer = self.loop.call_later(
            when - self.clock(), self._ring, context=contextvars.Context()
        )

    def _ring(self) -> None:
        heap, now, due = self._heap, self.clock() + TICK, []
        while heap and heap[0][0] <= now:
            due.append(heappop(heap))
        self._timer, self._due = None, math.inf
        if heap and heap[0][0] < math.inf:
            self._wind(heap[0][0])
        # One turn later: an answer that came in this turn wakes its task first, and wins.
        for alarm in due:
            self.loop.call_soon(_sound, alarm)


def _sound(alarm: Alarm) -> None:
    if alarm[2] is not None:
        alarm[2]()


_local = threading.local()


def alarms() -> Alarms:
    """The alarms of the running loop."""
    loop = asyncio.get_running_loop()
    known: Alarms | None = getattr(_local, "alarms", None)
    if known is None or known.loop is not loop:
        known = _local.alarms = Alarms(loop)
    return known


def clock() -> Clock:
    """The running loop's clock, or the system's where no loop runs."""
    try:
        return alarms().clock
    except RuntimeError:
        return time.monotonic
