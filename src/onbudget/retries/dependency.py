"""What is remembered about a dependency from one call to the next."""

import os
from collections.abc import Hashable
from threading import Lock
from weakref import WeakValueDictionary

from onbudget.retries.breaker import Breaker
from onbudget.retries.policy import Policy
from onbudget.retries.quota import Quota
from onbudget.retries.replicas import Replicas

MAX_ORIGINS = 1024


class Dependency:
    """One origin, or one function under `@retry`."""

    def __init__(self, name: str, policy: Policy) -> None:
        self.name, self._attempts = name, policy.max_attempts
        # A set and not a counter, because threads can add and discard without a lock.
        self.in_flight: set[Hashable] = set()
        self.reset()
        _all[id(self)] = self

    def reset(self) -> None:
        self.quota, self.breaker, self.replicas = Quota(self._attempts), Breaker(), Replicas()


_all: WeakValueDictionary[int, Dependency] = WeakValueDictionary()


def reset_dependencies() -> None:
    """Refill every retry quota and close every breaker, as a test needs before it starts."""
    for reference in _all.valuerefs():
        if (dependency := reference()) is not None:
            dependency.reset()


class Origins:
    """A client's dependencies. A crawler keeps finding new ones, so the oldest are forgotten."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, tuple[str, str]], Dependency] = {}
        self._lock = Lock()

    def get(self, origin: tuple[str, str], policy: Policy) -> Dependency:
        """`origin` is a scheme, and a host with its port if the URL has one."""
        # A forked child starts again, because its parent's calls in flight would never end here.
        known = self._known.get(key := (os.getpid(), origin))
        if known is not None:
            return known
        with self._lock:
            if len(self._known) >= MAX_ORIGINS:
                del self._known[next(iter(self._known))]
            return self._known.setdefault(key, Dependency(origin[1], policy))
