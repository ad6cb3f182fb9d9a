"""Send a retry to another replica, by remembering which ones have failed.

If a load balancer picks a replica for each connection, we stop using the connection. We do not
close it, because a balancer that counts connections would then always choose the failing replica.
If a name has several addresses, we connect to another address.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from onbudget.retries.attempt import AttemptState, Failure

T = TypeVar("T")

MAX_ADDRESSES = 64
FAILED_FOR = 10.0
"""For this long, an address that failed a call comes last. Then the load spreads over it again."""
UNREACHABLE_FOR = 30.0
"""The same for an address that refused a connection or did not answer."""
# Handshakes are work for the dependency too, so a long outage or overload must not cause many.
RECONNECTS = 500.0
"""Enough to replace a whole pool."""
RECONNECTS_PER_SUCCESS = 0.2
RECONNECTS_PER_SECOND = 5.0


class Replicas:
    def __init__(self) -> None:
        self._avoid_until: dict[str, float] = {}
        self._reconnects, self._counted_at = RECONNECTS, math.inf
        self.broken_at = -math.inf
        """The start of the last attempt whose connection broke."""
        self.successes = 0

    def avoids_any(self, now: float) -> bool:
        return max(self._avoid_until.copy().values(), default=now) > now

    def failed(self, attempt: AttemptState, failure: Failure, now: float) -> None:
        if failure.sent and attempt.status is None and not failure.timed_out:
            self.broken_at = max(self.broken_at, attempt.started)
        if attempt.address is not None:
            self.avoid(attempt.address, now, FAILED_FOR if failure.sent else UNREACHABLE_FOR)

    def avoid(self, address: str, now: float, seconds: float = UNREACHABLE_FOR) -> None:
        if len(self._avoid_until) >= MAX_ADDRESSES:
            self._avoid_until = {}
        self._avoid_until[address] = now + seconds

    def best_first(
        self, found: Iterable[T], now: float, address: Callable[[T], str] = str
    ) -> list[T]:
        """In the resolver's order, except that those which have just failed come last."""
        return sorted(found, key=lambda each: max(self._avoid_until.get(address(each), now), now))

    def try_set_aside(self, now: float) -> bool:
        """Pay for a new connection in place of one that brought a 5xx, if there is credit left."""
        earned = self.successes * RECONNECTS_PER_SUCCESS
        earned += max(now - self._counted_at, 0) * RECONNECTS_PER_SECOND
        self._reconnects = min(self._reconnects + earned, RECONNECTS)
        self.successes, self._counted_at = 0, now
        if affordable := self._reconnects >= 1:
            self._reconnects -= 1
        return affordable
