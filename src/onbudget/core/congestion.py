"""Overload of something that handlers wait for, such as a pool of threads or of connections.

Slow is not overloaded. A queue shows itself by holding up even the quickest requests: either by
more and more, or by so much that callers give up. The proof is that admitting fewer makes them
quicker. If it does not, the alarm was false, and the limit is dropped.
"""

import math
from collections import deque
from itertools import pairwise
from statistics import fmean, median
from typing import NamedTuple

WINDOW = 0.06
SAMPLES = 8
SMOOTHING = 0.4
QUEUE_TIME = 0.1
"""The wait that is left in the queue, so that the pool never runs dry."""
GROWTH = 0.3
"""Seconds of delay gained each second, as at 1.4 times capacity. A dependency that gets slower
does so in steps, or gently."""
CALM_AFTER = 1.0


class _Window(NamedTuple):
    end: float
    quickest: float
    arrivals: float
    answers: float
    """Both are for each second."""
    worn_out: bool
    in_flight: int


class Congestion:
    """One lane's limit on requests in flight, which is none until a queue shows."""

    def __init__(self) -> None:
        self.in_flight = 0
        self.limit = math.inf
        self.unhindered = math.inf
        """How long the quickest requests take when there is no queue."""
        self._throughput = 0.0
        self._spread = 0.0  # How much longer than that the average one takes.
        self._latencies: list[float] = []
        self._patience: list[float] = []
        self._arrived = 0
        self._opened = self._limited_since = self._last_refusal = -math.inf
        self._recent: deque[_Window] = deque(maxlen=16)
        self._doubts = 0

    def admits(self, now: float) -> bool:
        self._arrived += 1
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
        if not self._latencies and now - self._opened > 5:  # The lane has been quiet.
            self._opened, self._arrived = now, 0
            self._patience.clear()
            self._recent.clear()
        self._latencies.append(latency)
        # A limit is judged over a whole round of the requests that it admits.
        length = now - self._opened
        full = length >= WINDOW and len(self._latencies) >= SAMPLES
        if full and (self.limit == math.inf or length >= min(latency, 1.0)):
            self._close_window(now, busy_for)

    def _close_window(self, now: float, busy_for: float) -> None:
        latencies = sorted(self._latencies)
        # Not the very quickest: that may be a cache hit, which never joined the queue.
        quickest = latencies[len(latencies) // 10]
        length = now - self._opened
        throughput, worn_out = len(latencies) / length, self._worn_out(quickest)
        self._recent.append(
            _Window(now, quickest, self._arrived / length, throughput, worn_out, self.in_flight)
        )
        # Answers come in waves, and a limit that followed each one would make the waves higher.
        self._throughput += (throughput - self._throughput) * min(length / SMOOTHING, 1)
        self.unhindered = min(self.unhindered, quickest)
        wait, allowed = quickest - self.unhindered, max(QUEUE_TIME, self.unhindered / 2)
        # Little's law: the requests in service, and those in a queue of the allowed length.
        fitting = max(self._throughput * (self.unhindered + self._spread + allowed), 2.0)

        if self.limit < math.inf:
            if wait < allowed / 2:  # The queue has run dry, so there is room for more.
                fitting = max(fitting, self.limit + self._throughput * allowed / 4)
            self._review(fitting, quickest, now, still_slow=wait > 2 * allowed)
        elif wait > allowed and (self._growing() or self._giving_up() or self._piling_up(busy_for)):
            self.limit, self._doubts = fitting, 0
            self._limited_since = self._last_refusal = now
        else:  # Slower for good, perhaps. Get used to it, over half a minute or so.
            self.unhindered += wait * min(length / 30, 0.5)
            self._spread += (fmean(latencies) - quickest - self._spread) / 10
        self._latencies, self._patience, self._arrived, self._opened = [], [], 0, now

    def _growing(self) -> bool:
        steps = list(pairwise(list(self._recent)[-4:]))
        answers = [window.answers for _, window in steps]
        return (
            len(steps) == 3
            and all(b.quickest - a.quickest >= GROWTH * (b.end - a.end) for a, b in steps)
            # The median, since one burst of arrivals is a queue that will clear by itself.
            and median(window.arrivals for _, window in steps) >= 1.3 * fmean(answers)
            # A full pool answers at a steady rate. After a step to slower, the rate is recovering.
            and answers[-1] <= 1.3 * answers[0]
        )

    def _giving_up(self) -> bool:
        return sum(w.worn_out and w.arrivals >= w.answers for w in list(self._recent)[-4:]) >= 3

    def _piling_up(self, busy_for: float) -> bool:
        """Handlers that await often share the CPU in short turns, so the loop's lag stays low
        while ever more of them are in flight. Callers that wait their turn keep the number flat."""
        last = self._recent[-1]
        earlier = [w.in_flight for w in self._recent if 0.5 <= last.end - w.end <= busy_for]
        return bool(earlier) and (last.worn_out or last.in_flight > 1.2 * max(earlier) + 10)

    def _worn_out(self, quickest: float) -> bool:
        # A caller that hangs up sooner than anyone is answered is climbing a ladder of timeouts.
        # One that waited far longer than the quickest met a slow request, not a queue.
        worn_out = sum(0.9 * quickest <= after <= 1.5 * quickest for after in self._patience)
        return worn_out >= len(self._latencies) / 4

    def _review(self, fitting: float, quickest: float, now: float, *, still_slow: bool) -> None:
        admitted_under_limit = self._opened - quickest > self._limited_since
        self._doubts = self._doubts + 1 if still_slow and admitted_under_limit else 0
        if self._doubts == 2:
            self.limit, self.unhindered = math.inf, quickest
        elif self._last_refusal >= self._opened or fitting > self.limit:
            self.limit = fitting
