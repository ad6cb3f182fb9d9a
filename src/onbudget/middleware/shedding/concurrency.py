"""Overload of something that handlers wait for, such as a pool of threads or of connections.

A slow route is not always overloaded. A queue delays even the quickest requests, and it shows one
of the signs in `queueing.py`. The proof is that requests get quicker when fewer are admitted. If
they do not, the limit is dropped.
"""

import math
from bisect import bisect
from collections import deque
from statistics import fmean

from onbudget.middleware.shedding.queueing import (
    HISTORY,
    Window,
    abandoned,
    arrival_spike,
    giving_up,
    growing,
    piling_up,
)

WINDOW = 0.06
SAMPLES = 8
SMOOTHING = 0.4
QUEUE_TIME = 0.1
"""The wait that we allow in the queue, so that the pool always has work."""
UNQUEUED_LATENCY = 0.005
"""An answer quicker than this, such as a cache hit, has not been in a queue."""
BASELINE_DECAY = 30.0
"""How long the baseline takes to follow a partition that has become slower and stays so."""
IDLE_RESET = 5.0
RELEASE_AFTER = 1.0


class ConcurrencyLimiter:
    """One partition's limit on requests in flight. There is none until a queue appears."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.limit = math.inf
        self.baseline = math.inf
        """How long the quickest requests take when there is no queue."""
        self._spread = 0.0  # How much longer than that the average one takes.
        self._throughput = self._normal_throughput = 0.0
        self._latencies: list[float] = []
        self._abandoned_after: list[float] = []
        self._opened = self._limited_since = self._last_refusal = -math.inf
        self._recent: deque[Window] = deque(maxlen=HISTORY)
        self._failed_checks = 0

    def admits(self, now: float) -> bool:
        if self.in_flight >= self.limit:
            self._last_refusal = now
            return False
        if self.limit < math.inf and now - self._last_refusal > RELEASE_AFTER:
            self.limit = math.inf
        return True

    def record_abandoned(self, after: float) -> None:
        if len(self._abandoned_after) < 1000:
            self._abandoned_after.append(after)

    def record_latency(self, latency: float, now: float, busy_for: float) -> None:
        """`busy_for` is how long the event loop has had no time to spare."""
        if not self._latencies and now - self._opened > IDLE_RESET:
            self._opened = now
            self._abandoned_after.clear()
            self._recent.clear()
        self._latencies.append(latency)
        length = now - self._opened
        full = length >= WINDOW and len(self._latencies) >= SAMPLES
        # A limit is evaluated over one whole latency of the requests that it admits.
        if full and (self.limit == math.inf or length >= min(latency, 1.0)):
            self._close_window(now, busy_for)
            self._latencies, self._abandoned_after, self._opened = [], [], now

    def _close_window(self, now: float, busy_for: float) -> None:
        latencies, length = sorted(self._latencies), now - self._opened
        if len(queued := latencies[bisect(latencies, UNQUEUED_LATENCY) :]) >= SAMPLES / 2:
            latencies = queued
        count, quickest = len(latencies), latencies[len(latencies) // 10]
        spread, many_left = (
            fmean(latencies) - quickest,
            abandoned(self._abandoned_after, quickest, count),
        )
        self._recent.append(Window(now, quickest, spread, count, self.in_flight, many_left))
        # Answers come in waves, and a limit that followed each one would make the waves higher.
        self._throughput += (count / length - self._throughput) * min(length / SMOOTHING, 1)
        self.baseline = min(self.baseline, quickest)
        wait, allowed = quickest - self.baseline, max(QUEUE_TIME, self.baseline / 2)

        if self.limit < math.inf:
            self._adjust_limit(wait, allowed)
        elif wait > allowed / 2 and self._shows_queue(busy_for, long_wait=wait > allowed):
            self.limit, self._failed_checks = self._target_limit(allowed), 0
            self._limited_since = self._last_refusal = now
        else:
            self.baseline += wait * min(length / BASELINE_DECAY, 0.5)
            self._spread += (spread - self._spread) / 10
            if wait < allowed / 4:
                self._normal_throughput = max(self._throughput, 0.98 * self._normal_throughput)

    def _shows_queue(self, busy_for: float, *, long_wait: bool) -> bool:
        recent, normal = list(self._recent), self._normal_throughput
        return arrival_spike(recent, normal) or (
            long_wait
            and (growing(recent, normal) or giving_up(recent) or piling_up(recent, busy_for))
        )

    def _target_limit(self, allowed: float) -> float:
        """Little's law: the requests in service, and those in a queue of the allowed length."""
        return max(self._throughput * (self.baseline + self._spread + allowed), 2.0)

    def _adjust_limit(self, wait: float, allowed: float) -> None:
        quickest, target = self.baseline + wait, self._target_limit(allowed)
        if wait < allowed / 2:  # The queue is nearly empty, so there is room for more.
            target = max(target, self.limit + self._throughput * allowed / 4)
        admitted_under_limit = self._opened - quickest > self._limited_since
        self._failed_checks = (
            self._failed_checks + 1 if admitted_under_limit and wait > 2 * allowed else 0
        )
        if self._failed_checks == 2:
            self.limit, self.baseline = math.inf, quickest
        elif self._last_refusal >= self._opened or target > self.limit:
            self.limit = target
