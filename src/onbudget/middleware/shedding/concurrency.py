"""Overload of something that handlers wait for, such as a pool of threads or of connections.

Slow is not overloaded. A queue shows itself by holding up even the quickest requests, together
with one of the signs in `queueing.py`. The proof is that admitting fewer makes them quicker. If it
does not, the alarm was false, and the limit is dropped.
"""

import math
from bisect import bisect
from collections import deque
from statistics import fmean

from onbudget.middleware.shedding.queueing import (
    HISTORY,
    Window,
    giving_up,
    growing,
    piling_up,
    swamped,
    worn_out,
)

WINDOW = 0.06
SAMPLES = 8
SMOOTHING = 0.4
QUEUE_TIME = 0.1
"""The wait that is left in the queue, so that the pool never runs dry."""
BYPASS = 0.005
"""An answer quicker than this, such as a cache hit, has joined no queue."""
HABIT = 30.0
"""The time that it takes to get used to a lane that is slower for good."""
QUIET = 5.0
CALM_AFTER = 1.0


class Congestion:
    """One lane's limit on requests in flight, which is none until a queue shows."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.limit = math.inf
        self.unhindered = math.inf
        """How long the quickest requests take when there is no queue."""
        self._spread = 0.0  # How much longer than that the average one takes.
        self._throughput = self._calm_throughput = 0.0
        self._latencies: list[float] = []
        self._patience: list[float] = []
        self._opened = self._limited_since = self._last_refusal = -math.inf
        self._recent: deque[Window] = deque(maxlen=HISTORY)
        self._doubts = 0

    def admits(self, now: float) -> bool:
        if self.in_flight >= self.limit:
            self._last_refusal = now
            return False
        if self.limit < math.inf and now - self._last_refusal > CALM_AFTER:
            self.limit = math.inf
        return True

    def gave_up(self, after: float) -> None:
        if len(self._patience) < 1000:
            self._patience.append(after)

    def answered(self, latency: float, now: float, busy_for: float) -> None:
        """`busy_for` is how long the event loop has had no time to spare."""
        if not self._latencies and now - self._opened > QUIET:
            self._opened = now
            self._patience.clear()
            self._recent.clear()
        self._latencies.append(latency)
        length = now - self._opened
        full = length >= WINDOW and len(self._latencies) >= SAMPLES
        # A limit is judged over a whole round of the requests that it admits.
        if full and (self.limit == math.inf or length >= min(latency, 1.0)):
            self._close_window(now, busy_for)
            self._latencies, self._patience, self._opened = [], [], now

    def _close_window(self, now: float, busy_for: float) -> None:
        latencies, length = sorted(self._latencies), now - self._opened
        if len(queued := latencies[bisect(latencies, BYPASS) :]) >= SAMPLES / 2:
            latencies = queued
        count, quickest = len(latencies), latencies[len(latencies) // 10]
        spread, tired = fmean(latencies) - quickest, worn_out(self._patience, quickest, count)
        self._recent.append(Window(now, quickest, spread, count, self.in_flight, tired))
        # Answers come in waves, and a limit that followed each one would make the waves higher.
        self._throughput += (count / length - self._throughput) * min(length / SMOOTHING, 1)
        self.unhindered = min(self.unhindered, quickest)
        wait, allowed = quickest - self.unhindered, max(QUEUE_TIME, self.unhindered / 2)

        if self.limit < math.inf:
            self._review(wait, allowed)
        elif wait > allowed / 2 and self._queueing(busy_for, long_wait=wait > allowed):
            self.limit, self._doubts = self._fitting(allowed), 0
            self._limited_since = self._last_refusal = now
        else:
            self.unhindered += wait * min(length / HABIT, 0.5)
            self._spread += (spread - self._spread) / 10
            if wait < allowed / 4:
                self._calm_throughput = max(self._throughput, 0.98 * self._calm_throughput)

    def _queueing(self, busy_for: float, *, long_wait: bool) -> bool:
        recent, calm = list(self._recent), self._calm_throughput
        return swamped(recent, calm) or (
            long_wait
            and (growing(recent, calm) or giving_up(recent) or piling_up(recent, busy_for))
        )

    def _fitting(self, allowed: float) -> float:
        """Little's law: the requests in service, and those in a queue of the allowed length."""
        return max(self._throughput * (self.unhindered + self._spread + allowed), 2.0)

    def _review(self, wait: float, allowed: float) -> None:
        quickest, fitting = self.unhindered + wait, self._fitting(allowed)
        if wait < allowed / 2:  # The queue has run dry, so there is room for more.
            fitting = max(fitting, self.limit + self._throughput * allowed / 4)
        admitted_under_limit = self._opened - quickest > self._limited_since
        self._doubts = self._doubts + 1 if admitted_under_limit and wait > 2 * allowed else 0
        if self._doubts == 2:
            self.limit, self.unhindered = math.inf, quickest
        elif self._last_refusal >= self._opened or fitting > self.limit:
            self.limit = fitting
