"""Overload of the CPU. Requests then queue in the event loop, where no counter sees them, so we
read the queue from the lag of a timer that should tick every `TICK_EVERY`."""

import math
from collections.abc import Hashable

TICK_EVERY = 0.01
TARGET = 0.04
"""The length that a turn of the loop is held to. A new connection needs several turns."""
ALARMING = 0.1
CROWD = 16
"""Requests in one turn. At 70% of capacity, chance gathers so many once in about 100,000 turns."""
CALM_AFTER = 1.0


class Backlog:
    """Overload is a lag that keeps growing with a crowd of requests behind it. After a pause,
    such as for garbage collection, each turn is shorter than the pause, and nothing is shed.

    In overload, each lane has an allowance of requests for each tick, which is tuned until the
    lag is near `TARGET`. The loop ticks more often when it has time to spare, so it never idles.
    """

    def __init__(self) -> None:
        self.due = math.inf
        self.allowance = math.inf
        self._admitted = 0
        self._used: dict[Hashable, float] = {}
        self._late_turns = 0
        self._worst = 0.0
        self._last_late = self._last_refusal = -math.inf

    def admits(self, lane: Hashable, weight: float, now: float) -> bool:
        """`weight` is 1, or less for a lane whose requests are known to be cheap."""
        if self.allowance == math.inf:
            self._admitted += 1
            return not self._overloaded(now - self.due, now)
        used = self._used.get(lane, 0.0) + weight
        if used > self.allowance:
            self._last_refusal = now
            return False
        self._used[lane] = used
        return True

    def tick(self, now: float) -> None:
        lag = now - self.due
        if self.allowance == math.inf:
            self._observe(lag, now)
        elif now - self._last_refusal > CALM_AFTER:
            self.allowance, self._late_turns, self._worst = math.inf, 0, 0.0
        elif lag <= TARGET:
            self.allowance = min(self.allowance * 1.1, 1e6)
        else:
            most_used = max(self._used.values(), default=0.0) or self.allowance
            self.allowance = max(min(self.allowance, most_used) * max(TARGET / lag, 0.5), 2.0)
        self._admitted = 0
        self._used.clear()
        self.due = now + TICK_EVERY

    def _observe(self, lag: float, now: float) -> None:
        if lag > TARGET and not self._overloaded(lag, now):
            self._late_turns += 1
            self._worst, self._last_late = max(self._worst, lag), now
        elif now - self._last_late > TARGET:  # The loop has had time to spare.
            self._late_turns, self._worst = 0, 0.0

    def _overloaded(self, lag: float, now: float) -> bool:
        if self._late_turns < 2 or self._admitted < CROWD or lag < max(ALARMING, self._worst):
            return False
        self.allowance = max(self._admitted * TARGET / lag, 2.0)
        self._last_refusal = now
        return True
