"""The circuit breaker: stop calling a dependency that fails everything."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from onbudget.http.paths import fold_ids

STREAK = 50
"""Failed calls in a row that open it. A failure rate of one half never reaches this by chance."""
SHORTEST_STREAK = 2.0
"""How long a streak must last while other calls are in flight: failures are often quicker than
answers, so the answers may be on their way."""
ROUTE_STREAK = 2
"""The failures within the streak that show that a route is part of the outage."""
MAX_ROUTES = 256
"""A streak that covers this many routes blocks all routes."""
PROBE_EVERY = 1.0

Target: TypeAlias = tuple[str, str]
"""A call's method and path."""


@dataclass(slots=True)
class _Route:
    only_path: str | None
    """Set while all its failures were on one path, which may be one bad record."""
    failures: int = 0
    longest_wait: float = 0.0
    last_tried: float = -math.inf


class Breaker:
    """One origin's breaker. Any answer closes it.

    While it is open, it blocks only calls like those that failed. It lets through a call to a
    route that has not failed, and a call that can wait much longer than those that timed out.

    Probes are let through at fixed times. Nothing waits for a probe's result, so one that hangs or
    is cancelled cannot leave the breaker stuck.
    """

    def __init__(self) -> None:
        self.open = False
        self._streak = self._unreachable = 0
        self._since = self._next_probe = self._longest_wait = 0.0
        self._routes: dict[Target, _Route] = {}

    def blocks(self, target: Target, longest_wait: float) -> bool:
        """Whether an open breaker applies to a call that can wait for `longest_wait`."""
        if self._unreachable >= STREAK // 2 or len(self._routes) >= MAX_ROUTES:
            return longest_wait <= 2 * self._longest_wait
        route = self._routes.get(_route_of(target))
        return (
            route is not None
            and route.failures >= ROUTE_STREAK
            and route.only_path in (None, target[1])
            and longest_wait <= 2 * route.longest_wait
        )

    def try_acquire(self, now: float, target: Target, longest_wait: float) -> bool:
        """Let a call through an open breaker, if that does not apply to it or a probe is due."""
        if not self.blocks(target, longest_wait):
            return True
        route = self._routes.get(_route_of(target))
        # A busy route would take every probe, so each route also has a turn of its own.
        turn = math.inf if route is None else route.last_tried + PROBE_EVERY * len(self._routes)
        if now < min(self._next_probe, turn):
            return False
        self._next_probe = now + PROBE_EVERY
        if route is not None:
            route.last_tried = now
        return True

    def succeeded(self) -> None:
        self._streak = 0
        self.open = False

    def failed(
        self, now: float, target: Target | None, longest_wait: float, *, others_in_flight: bool
    ) -> None:
        """`target` is `None` if no connection could be made, which holds for every route.
        `longest_wait` is how long the call could wait, or infinite if it did not time out."""
        if self._streak == 0:
            self._since, self._longest_wait, self._unreachable, self._routes = now, 0.0, 0, {}
        self._streak += 1
        self._longest_wait = max(self._longest_wait, longest_wait)
        if target is None:
            self._unreachable += 1
        elif len(self._routes) < MAX_ROUTES:
            route = self._routes.setdefault(_route_of(target), _Route(target[1]))
            route.failures += 1
            route.longest_wait = max(route.longest_wait, longest_wait)
            if route.only_path != target[1]:
                route.only_path = None
            if not self.open or route.failures <= ROUTE_STREAK:
                route.last_tried = now
        proven = not others_in_flight or now - self._since >= SHORTEST_STREAK
        if self._streak >= STREAK and proven and not self.open:
            self.open = True
            self._next_probe = now + PROBE_EVERY


def _route_of(target: Target) -> Target:
    return target[0], fold_ids(target[1])
