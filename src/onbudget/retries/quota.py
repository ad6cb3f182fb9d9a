"""The retry quota. Successes pay for retries and hedges, so these cannot make an outage worse."""

import math

INITIAL = 20.0
MAXIMUM = 100.0
"""The most that an outage can use, however many successes came before it."""
REFILL_RATE = 0.5
"""Retries a second that come back by themselves, up to the initial balance. A program that calls
rarely has no successes to earn them with."""


class Quota:
    """One origin's balance. Threads may race on it, which costs one retry more or less."""

    def __init__(self, attempts: int) -> None:
        # One call always gets all the attempts that its policy asks for.
        self._balance = self._initial = max(INITIAL, attempts - 1)
        self._maximum = max(MAXIMUM, self._initial)
        self._changed_at = math.inf

    def balance(self, now: float) -> float:
        if self._balance >= self._initial or now <= self._changed_at:
            return self._balance
        return min(self._balance + (now - self._changed_at) * REFILL_RATE, self._initial)

    def allows_retry(self, now: float, requested: bool = False) -> bool:
        """A retry that the dependency asked for may overdraw, up to what a full quota allows."""
        lowest = INITIAL - MAXIMUM if requested else 0
        return self._balance >= 1 or self.balance(now) >= lowest + 1

    def add(self, retries: float, now: float) -> None:
        """Earn `retries`, or spend them if the number is negative."""
        if retries < 0 or self._balance < self._maximum:
            self._balance, self._changed_at = min(self.balance(now) + retries, self._maximum), now
