"""The retry quota: retries and hedges are paid for by successes, so they cannot feed an outage."""

import math

OPENING = 20.0
CEILING = 100.0
"""All that an outage can draw on, however long the good times before it were."""
TRICKLE = 0.5
"""Retries a second that come back by themselves, up to the opening balance: a program that
calls rarely has no successes to earn them with."""


class Quota:
    """One origin's balance. Threads may race on it, which costs a retry more or less."""

    __slots__ = ("_opening", "_topped_up", "balance")

    def __init__(self, attempts: int) -> None:
        # However many attempts were asked for, one call gets them all.
        self.balance = self._opening = max(OPENING, attempts - 1)
        self._topped_up = math.inf

    def earn(self, retries: float) -> None:
        ceiling = max(CEILING, self._opening)
        if self.balance < ceiling:
            self.balance = min(self.balance + retries, ceiling)

    def available(self, now: float, *, invited: bool = False) -> bool:
        """A retry that the dependency asked for may overdraw, up to what a full quota allows."""
        if self.balance < self._opening and now > self._topped_up:
            self.balance = min(self.balance + (now - self._topped_up) * TRICKLE, self._opening)
        self._topped_up = now
        return self.balance >= (1 - (CEILING - OPENING) if invited else 1)

    def spend(self) -> None:
        self.balance -= 1
