"""What is remembered about a dependency from one call to the next."""

from collections.abc import Hashable
from threading import Lock

from onbudget.core.breaker import Breaker
from onbudget.core.policy import Policy
from onbudget.core.quota import Quota

MAX_ORIGINS = 1024


class Dependency:
    """One origin, or one function under `@retry`."""

    __slots__ = ("__weakref__", "breaker", "in_flight", "name", "quota")

    def __init__(self, name: str, policy: Policy) -> None:
        self.name = name
        self.quota = Quota(policy.max_attempts)
        self.breaker = Breaker()
        # A set and not a counter, since adding and discarding need no lock between threads.
        self.in_flight: set[Hashable] = set()


class Origins:
    """A client's dependencies. A crawler meets no end of them, so the oldest are forgotten."""

    def __init__(self) -> None:
        self._known: dict[tuple[str, str], Dependency] = {}
        self._lock = Lock()

    def get(self, scheme: str, host: str, policy: Policy) -> Dependency:
        """`host` includes the port, if the URL has one."""
        known = self._known.get((scheme, host))
        if known is not None:
            return known
        with self._lock:
            if len(self._known) >= MAX_ORIGINS:
                del self._known[next(iter(self._known))]
            return self._known.setdefault((scheme, host), Dependency(host, policy))
