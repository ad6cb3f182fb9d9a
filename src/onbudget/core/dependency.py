"""What is remembered about a dependency from one call to the next."""

import os
from collections.abc import Hashable
from threading import Lock

from onbudget.core.breaker import Breaker
from onbudget.core.policy import Policy
from onbudget.core.quota import Quota
from onbudget.core.replicas import Replicas

MAX_ORIGINS = 1024


class Dependency:
    """One origin, or one function under `@retry`."""

    __slots__ = ("__weakref__", "breaker", "in_flight", "name", "quota", "replicas")

    def __init__(self, name: str, policy: Policy) -> None:
        self.name = name
        self.quota = Quota(policy.max_attempts)
        self.breaker = Breaker()
        self.replicas = Replicas()
        # A set and not a counter, since adding and discarding need no lock between threads.
        self.in_flight: set[Hashable] = set()


class Origins:
    """A client's dependencies. A crawler meets no end of them, so the oldest are forgotten."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, str, str], Dependency] = {}
        self._lock = Lock()

    def get(self, scheme: str, host: str, policy: Policy) -> Dependency:
        """`host` includes the port, if the URL has one."""
        # A forked child starts afresh: its parent's calls in flight would never end here.
        known = self._known.get(key := (os.getpid(), scheme, host))
        if known is not None:
            return known
        with self._lock:
            if len(self._known) >= MAX_ORIGINS:
                del self._known[next(iter(self._known))]
            return self._known.setdefault(key, Dependency(host, policy))
