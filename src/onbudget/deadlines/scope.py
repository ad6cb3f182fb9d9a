"""The current deadline: nested scopes that can only shrink, held in one context variable."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from onbudget.deadlines.timers import Clock


@dataclass(slots=True, eq=False)
class DeadlineScope:
    """Work that must end by `at`, and no later than the scope around it.

    A task keeps the scope that it was started in. So the owner of a scope changes it in place,
    and `lift` frees all such tasks at once.
    """

    clock: Clock
    at: float
    budget: float
    parent: DeadlineScope | None

    def left(self) -> float:
        left = self.at - self.clock()
        return left if self.parent is None else min(left, self.parent.left())

    def tightest(self) -> DeadlineScope:
        """The scope that ends first: this one, or one around it."""
        if self.parent is not None and self.parent.left() <= self.at - self.clock():
            return self.parent.tightest()
        return self

    def lift(self) -> None:
        self.at = math.inf


@dataclass(slots=True, eq=False)
class RequestDeadline(DeadlineScope):
    """The outermost scope of a request. It has no parent, because a server may carry the context
    of one request over to the next."""

    shortened: bool
    """The caller asked for less time than the route's budget."""
    clean_up_began: float = -math.inf
    """When a call or a `deadline()` block last failed. The handler may be cleaning up since."""
    wait_abandoned: bool = False
    """A timeout has ended one of the handler's waits, so that work may still be going on."""
    thread_jobs: dict[object, Callable[[], bool]] | None = None
    """Its unfinished jobs in threads. The hooks in `threads.py` keep this up to date."""


current_deadline: ContextVar[DeadlineScope | None] = ContextVar("onbudget.deadline", default=None)


def request_deadline() -> RequestDeadline | None:
    scope = current_deadline.get()
    while scope is not None and scope.parent is not None:
        scope = scope.parent
    return scope if isinstance(scope, RequestDeadline) else None


def begin_clean_up(*, wait_abandoned: bool = False) -> None:
    """Tell the request, if there is one, that its handler is about to get a failure."""
    if request := request_deadline():
        request.clean_up_began = request.clock()
        request.wait_abandoned |= wait_abandoned


def remaining() -> float | None:
    """The seconds left before the deadline, never below zero, or `None` if there is none."""
    scope = current_deadline.get()
    left = math.inf if scope is None else scope.left()
    return None if left == math.inf else max(left, 0.0)
