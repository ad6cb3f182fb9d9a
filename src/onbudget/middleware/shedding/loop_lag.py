"""Overload of the CPU. Requests then queue in the event loop, where no counter sees them. So we
measure that queue by the lag of a timer that should tick every `TICK_INTERVAL`."""

import math
from collections import deque
from collections.abc import Hashable

from onbudget.middleware.shedding.concurrency import RELEASE_AFTER

TICK_INTERVAL = 0.01
IDLE_LAG = 0.002
LATE_LAG = 0.04
TARGET_LAG = 0.08
"""The length that we aim at for one iteration of the loop. A new connection needs several."""
HIGH_LAG = 0.1
MIN_BATCH = 16
"""Requests in one iteration. At 70% of capacity, so many arrive by chance once in about 100,000."""


class _LagEpisode:
    """Late iterations in a row, with no spare time between them."""

    def __init__(self) -> None:
        self.iterations = self.admitted = self.batch = 0
        self.worst = 0.0
        self.recent_worst: deque[float] = deque(maxlen=4)
        self.last = -math.inf
        self.growing = False

    def has_grown(self, lag: float) -> bool:
        """Whether the lag grew sharply, as in a heavy overload, or slowly, as in a mild one."""
        sharply = self.admitted >= MIN_BATCH / 2 and lag >= max(HIGH_LAG, 1.5 * self.worst)
        # Callers that wait for each answer before they ask again make a long but flat lag.
        slowly = self.iterations > 4 and lag >= max(3 * HIGH_LAG, 1.3 * self.recent_worst[0])
        return sharply or slowly


class LoopLagLimiter:
    """The loop is overloaded if its lag keeps growing while many requests arrive in one iteration.
    After a pause, such as for garbage collection, the lag does not grow, so nothing is shed.

    In overload, each partition has an allowance of requests for each tick, which is tuned until the
    lag is near `TARGET_LAG`. The loop ticks more often when it has spare time, so it never idles.
    """

    def __init__(self, now: float) -> None:
        self.due = now
        self.last_idle = now
        """When the loop last had time to spare."""
        self.allowance = math.inf
        self._admitted = 0
        self._used: dict[Hashable, float] = {}
        self._episode = _LagEpisode()
        self._last_refusal = -math.inf

    def admits(self, partition: Hashable, weight: float, now: float) -> bool:
        """`weight` is 1, or less for a partition whose requests are known to be cheap."""
        used = self._used.get(partition, 0.0) + weight
        if used > self.allowance:
            self._last_refusal = now
            return False
        self._used[partition] = used
        self._admitted += 1
        if self._episode.iterations and self.allowance == math.inf:
            self._check_overload(now - self.due, now)
        return True

    def tick(self, now: float) -> None:
        lag = now - self.due
        if lag < IDLE_LAG:
            self.last_idle = now
        if self.allowance == math.inf:
            self._observe(lag, now)
        elif now - self._last_refusal > RELEASE_AFTER:
            self.allowance, self._episode = math.inf, _LagEpisode()
        elif lag <= TARGET_LAG:
            self.allowance = min(self.allowance * 1.1, 1e6)
        else:
            most_used = max(self._used.values(), default=0.0) or self.allowance
            self.allowance = max(min(self.allowance, most_used) * max(TARGET_LAG / lag, 0.5), 2.0)
        self._admitted = 0
        self._used.clear()
        self.due = now + TICK_INTERVAL

    def _observe(self, lag: float, now: float) -> None:
        episode = self._episode
        if episode.iterations:
            self._check_overload(lag, now)
        # A request's work may come one iteration after its admission, so a quick one counts too.
        if lag > LATE_LAG or now - episode.last <= LATE_LAG:
            episode.admitted += self._admitted
            episode.batch = max(episode.batch, self._admitted)
        elif episode.iterations:
            self._episode = _LagEpisode()
        if lag > LATE_LAG:
            episode.iterations, episode.worst, episode.last = (
                episode.iterations + 1,
                max(episode.worst, lag),
                now,
            )
            episode.recent_worst.append(episode.worst)

    def _check_overload(self, lag: float, now: float) -> None:
        episode = self._episode
        episode.growing = episode.growing or episode.has_grown(lag)
        if episode.growing and (batch := max(episode.batch, self._admitted)) >= MIN_BATCH:
            self.allowance = max(batch * TARGET_LAG / max(lag, episode.worst, TARGET_LAG), 2.0)
            self._last_refusal = now
