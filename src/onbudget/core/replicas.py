"""Send a retry somewhere else: what failures have shown about the replicas behind one origin.

A balancer that picks a replica for each connection is left by closing the connection. A name with
several addresses is left by dialling another address.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from onbudget.core.attempt import Attempt, Failure
from onbudget.core.quota import Quota

T = TypeVar("T")

MAX_ADDRESSES = 64
UNREACHABLE_FOR = 30.0
"""For this long, an address that took no connection comes after those that only failed a call."""
RECONNECTS_PER_SUCCESS = 0.2
"""Handshakes are work for the dependency too, so an outage or an overload must not cause many."""


class Replicas:
    __slots__ = ("_avoid_until", "_reconnects", "broken_at", "successes")

    def __init__(self) -> None:
        self._avoid_until: dict[str, float] = {}
        self._reconnects = Quota(1)
        self.broken_at = -math.inf
        """The start of the last attempt whose connection broke."""
        self.successes = 0

    @property
    def any_failed(self) -> bool:
        return bool(self._avoid_until)

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> None:
        if failure.sent and attempt.status is None and not failure.timed_out:
            self.broken_at = max(self.broken_at, attempt.started)
        if attempt.address is None:
            return
        if failure.sent:
            self._avoid(attempt.address, now)
        else:
            self.unreachable(attempt.address, now)

    def unreachable(self, address: str, now: float) -> None:
        self._avoid(address, now + UNREACHABLE_FOR)

    def _avoid(self, address: str, until: float) -> None:
        if len(self._avoid_until) >= MAX_ADDRESSES:
            self._avoid_until = {}
        self._avoid_until[address] = until

    def best_first(self, found: Iterable[T], address: Callable[[T], str] = str) -> list[T]:
        """Those that never failed, in the resolver's order. Then those that failed longest ago."""
        return sorted(found, key=lambda each: self._avoid_until.get(address(each), -math.inf))

    def replaces_connection(self, status: int, now: float) -> bool:
        """Whether to close the connection that brought `status`. The reconnect is then paid for."""
        if status < 500:
            return False
        earned, self.successes = self.successes * RECONNECTS_PER_SUCCESS, 0
        self._reconnects.earn(earned)
        if affordable := self._reconnects.available(now):
            self._reconnects.spend()
        return affordable
