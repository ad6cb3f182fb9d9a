"""The circuit breaker: stop calling a dependency that fails everything."""

import math
from dataclasses import dataclass
from typing import TypeAlias

from onbudget.core.attempt_record import fold_ids

STREAK = 50
"""Failed calls in a row that open it. A dependency that fails half never gets there by chance."""
SHORTEST_STREAK = 2.0
"""How long a streak must last while other calls are in flight: failures are often quicker than
answers, so the answers may be on their way."""
ROUTE_STREAK = 2
"""The failures within the streak that show that a route is part of the outage."""
MAX_ROUTES = 256
"""A streak that covers this many routes is taken to cover them all."""
PROBE_EVERY = 1.0

Target: TypeAlias = tuple[str, str]
"""A call's method and path."""


@dataclass(slots=True)
class _Route:
    only_path: str | None
    """Set while all its failures were on one path, which may be one bad record."""
    failures: int = 0
    patience: float = 0.0
    last_tried: float = -math.inf


class Breaker:
    """One origin's breaker. Any answer closes it.

    While open it blocks only the calls that the failures say something about. A route that has
    not failed is still called, and so is any route by a call that can wait much longer than those
    that timed out.

    Probes are let through by the clock. Nothing waits for a probe to report back, so one that
    hangs or is cancelled cannot leave the breaker stuck.
    """

    __slots__ = ("_next_probe", "_patience", "_routes", "_since", "_streak", "_unreachable", "open")

    def __init__(self) -> None:
        self.open = False
        self._streak = self._unreachable = 0
        self._since = self._next_probe = self._patience = 0.0
        self._routes: dict[Target, _Route] = {}

    def blocks(self, target: Target, patience: float) -> bool:
        """Whether an open breaker applies to a call that can wait for `patience` seconds."""
        if self._unreachable >= STREAK // 2 or len(self._routes) >= MAX_ROUTES:
            return patience <= 2 * self._patience
        route = self._routes.get(_route_of(target))
        return (
            route is not None
            and route.failures >= ROUTE_STREAK
            and route.only_path in (None, target[1])
            and patience <= 2 * route.patience
        )

    def admits(self, now: float, target: Target, patience: float) -> bool:
        if not self.blocks(target, patience):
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
        self, now: float, target: Target | None, patience: float, *, others_in_flight: bool
    ) -> None:
        """`target` is `None` if no connection could be made, which holds for every route.
        `patience` is how long the call could wait, or infinite if it did not time out."""
        if self._streak == 0:
            self._since, self._patience, self._unreachable, self._routes = now, 0.0, 0, {}
        self._streak += 1
        self._patience = max(self._patience, patience)
        if target is None:
            self._unreachable += 1
        elif len(self._routes) < MAX_ROUTES:
            route = self._routes.setdefault(_route_of(target), _Route(target[1]))
            route.failures += 1
            route.patience = max(route.patience, patience)
            if route.only_path != target[1]:
                route.only_path = None
            if not self.open or route.failures <= ROUTE_STREAK:
                route.last_tried = now
        convinced = not others_in_flight or now - self._since >= SHORTEST_STREAK
        if self._streak >= STREAK and convinced and not self.open:
            self.open = True
            self._next_probe = now + PROBE_EVERY


def _route_of(target: Target) -> Target:
    return target[0], fold_ids(target[1])
