"""Waits that we end from outside, by calling their `abort` from a thread or from the loop."""

import asyncio
import math
from contextlib import suppress
from time import perf_counter

from onbudget.deadlines.cancel_scope import CancelScope
from onbudget.deadlines.timers import Timer, loop_timers
from onbudget.deadlines.waits import SHORTEST_WAIT, Wait
from onbudget.deadlines.watchdog import watchdog


class SyncWait(Wait):
    """A wait in a thread. At the deadline, the watchdog's thread calls `abort`."""

    _cut_at = 0.0
    _hurried = False

    def abort(self, since_cut: float) -> float | None:
        """Make the operation end, without blocking. It is never called after the block has ended.

        Returns the seconds after which it wants to be called again, if the block still runs then.
        """
        raise NotImplementedError

    def _start(self, left: float) -> None:
        if not left:  # A stream's next row may come sooner than the watchdog wakes.
            left = self.on_due(perf_counter()) or math.inf
        watchdog.add(self, left)  # Even with no budget, a disconnect may end it.
        if self._hurried:
            watchdog.hurry(self)

    def _stop(self, error: BaseException | None) -> bool:
        watchdog.remove(self)
        return self.was_cut and self._end_cut(error)

    def _end_cut(self, error: BaseException | None) -> bool:
        """The rest of `_stop`, for a wait that was cut."""
        return isinstance(error, Exception | None)

    def check(self) -> None:
        if not self.was_cut:
            self._hurried = True
            watchdog.hurry(self)

    def on_due(self, now: float) -> float | None:
        if not self.was_cut:
            if (left := self.left()) >= SHORTEST_WAIT / 10:
                return left
            self.was_cut, self._cut_at = True, now
        return self.abort(now - self._cut_at)


class AsyncWait(Wait, CancelScope):
    """A wait in a task. At the deadline, the event loop calls `abort`."""

    _timer: Timer | None = None
    _loop: asyncio.AbstractEventLoop | None = None
    """It is set while the block runs."""
    _cut_at = 0.0

    def abort(self, since_cut: float) -> float | None:
        """As for `SyncWait`. This default cancels the task, up to the end of the block."""
        self.cancel()
        return None

    def _start(self, left: float) -> None:
        self._timers = timers = loop_timers()
        CancelScope.__init__(self, timers.loop)  # It belongs to the task that enters the block.
        self._loop = timers.loop
        if not left:
            self._on_due()
        elif left < math.inf:
            self._timer = timers.schedule(timers.clock() + left, self._on_due)

    def _stop(self, error: BaseException | None) -> bool:
        self._loop = None
        if self._timer is not None:
            self._timers.cancel(self._timer)
            self._timer = None
        return self.was_cut and self._end_cut(error)

    def _end_cut(self, error: BaseException | None) -> bool:
        """As for `SyncWait`."""
        by_others = self.cancelled_by_others()
        self.uncancel()
        return not by_others and isinstance(error, Exception | asyncio.CancelledError | None)

    def check(self) -> None:
        # The wait may be on another loop than the request's, as under `asyncio.run` in a thread.
        if (loop := self._loop) is not None:
            with suppress(RuntimeError):  # That loop has been closed.
                loop.call_soon_threadsafe(self._check_on_loop)

    def _check_on_loop(self) -> None:
        if self._loop is not None and not self.was_cut:
            if self._timer is not None:
                self._timers.cancel(self._timer)
            self._on_due()

    def _on_due(self) -> None:
        now = self._timers.clock()
        if not self.was_cut and (left := self.left()) >= SHORTEST_WAIT / 10:
            again: float | None = left
        else:
            if not self.was_cut:
                self.was_cut, self._cut_at = True, now
            again = self.abort(now - self._cut_at)
        if again is not None and again < math.inf:
            self._timer = self._timers.schedule(now + again, self._on_due)
