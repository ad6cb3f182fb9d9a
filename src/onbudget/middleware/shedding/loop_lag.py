"""Overload of the CPU. Requests then queue in the event loop, where no counter sees them, so we
read the queue from the lag of a timer that should tick every `TICK_EVERY`."""

import math
from collections import deque
from collections.abc import Hashable

from onbudget.middleware.shedding.concurrency import CALM_AFTER

TICK_EVERY = 0.01
PUNCTUAL = 0.002
LATE = 0.04
TARGET = 0.08
"""The length that a turn of the loop is held to. A new connection needs several turns."""
ALARMING = 0.1
CROWD = 16
"""Requests in one turn. At 70% of capacity, chance gathers so many once in about 100,000 turns."""


class _Spell:
    """A run of late turns, with no time to spare between them."""

    def __init__(self) -> None:
        self.turns = self.admitted = self.crowd = 0
        self.worst = 0.0
        self.earlier_worsts: deque[float] = deque(maxlen=4)
        self.last = -math.inf
        self.growing = False

    def outgrown_by(self, lag: float) -> bool:
        """Sharply, as in a heavy overload, or after many turns, as in a mild one."""
        sharply = self.admitted >= CROWD / 2 and lag >= max(ALARMING, 1.5 * self.worst)
        # Callers that wait their turn make a lag that is long but flat.
        slowly = self.turns > 4 and lag >= max(3 * ALARMING, 1.3 * self.earlier_worsts[0])
        return sharply or slowly


class Backlog:
    """Overload is a lag that keeps growing with a crowd of requests behind it. After a pause,
    such as for garbage collection, each turn is shorter than the pause, and nothing is shed.

    In overload, each lane has an allowance of requests for each tick, which is tuned until the
    lag is near `TARGET`. The loop ticks more often when it has time to spare, so it never idles.
    """

    def __init__(self, now: float) -> None:
        self.due = now
        self.last_idle = now
        """When the loop last had time to spare."""
        self.allowance = math.inf
        self._admitted = 0
        self._used: dict[Hashable, float] = {}
        self._spell = _Spell()
        self._last_refusal = -math.inf

    def admits(self, lane: Hashable, weight: float, now: float) -> bool:
        """`weight` is 1, or less for a lane whose requests are known to be cheap."""
        used = self._used.get(lane, 0.0) + weight
        if used > self.allowance:
            self._last_refusal = now
            return False
        self._used[lane] = used
        self._admitted += 1
        if self._spell.turns and self.allowance == math.inf:
            self._judge(now - self.due, now)
        return True

    def tick(self, now: float) -> None:
        lag = now - self.due
        if lag < PUNCTUAL:
            self.last_idle = now
        if self.allowance == math.inf:
            self._observe(lag, now)
        elif now - self._last_refusal > CALM_AFTER:
            self.allowance, self._spell = math.inf, _Spell()
        elif lag <= TARGET:
            self.allowance = min(self.allowance * 1.1, 1e6)
        else:
            most_used = max(self._used.values(), default=0.0) or self.allowance
            self.allowance = max(min(self.allowance, most_used) * max(TARGET / lag, 0.5), 2.0)
        self._admitted = 0
        self._used.clear()
        self.due = now + TICK_EVERY

    def _observe(self, lag: float, now: float) -> None:
        spell = self._spell
        if spell.turns:
            self._judge(lag, now)
        # A request's work may come a turn after its admission, so a quick turn counts too.
        if lag > LATE or now - spell.last <= LATE:
            spell.admitted += self._admitted
            spell.crowd = max(spell.crowd, self._admitted)
        elif spell.turns:
            self._spell = _Spell()
        if lag > LATE:
            spell.turns, spell.worst, spell.last = spell.turns + 1, max(spell.worst, lag), now
            spell.earlier_worsts.append(spell.worst)

    def _judge(self, lag: float, now: float) -> None:
        spell = self._spell
        spell.growing = spell.growing or spell.outgrown_by(lag)
        if spell.growing and (crowd := max(spell.crowd, self._admitted)) >= CROWD:
            self.allowance = max(crowd * TARGET / max(lag, spell.worst, TARGET), 2.0)
            self._last_refusal = now
