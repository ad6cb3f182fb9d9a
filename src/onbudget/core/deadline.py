"""Deadlines: scopes that only shrink, held in one context variable."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from types import TracebackType
from typing import TYPE_CHECKING

from onbudget.core.alarms import TICK, Clock, alarms, clock
from onbudget.core.durations import Duration, format_duration
from onbudget.core.errors import ConfigError, DeadlineExceeded

if TYPE_CHECKING:
    from onbudget.core.call import Call


class Scope:
    """A stretch of work that must end by `at`, and no later than the scope around it.

    A task keeps the scope that it was started in, so the owner of a scope changes it in place:
    `lift` frees every such task at once.
    """

    __slots__ = ("at", "budget", "clock", "parent", "troubled")

    def __init__(self, clock: Clock, now: float, budget: float, parent: Scope | None) -> None:
        self.clock = clock
        self.at = now + budget
        self.budget = budget
        self.parent = parent
        # Calls inside this scope that have not gone well, if its owner wants to know.
        self.troubled: set[Call] | None = None

    def left(self) -> float:
        left = self.at - self.clock()
        return left if self.parent is None else min(left, self.parent.left())

    def tightest(self) -> Scope:
        """The scope whose end comes first."""
        if self.parent is not None and self.parent.left() <= self.at - self.clock():
            return self.parent.tightest()
        return self

    def lift(self) -> None:
        self.at = math.inf
        self.troubled = None


current: ContextVar[Scope | None] = ContextVar("onbudget.deadline", default=None)


class RequestScope(Scope):
    """The outermost scope of a request. It remembers our latest errors, which the server needs to
    tell one that the handler let go from a 500 of the app's own."""

    __slots__ = ("errors", "failed_at", "shortened", "unhandled")

    def __init__(self, clock: Clock, now: float, budget: float, shortened: bool) -> None:
        # Not by way of `Scope.__init__`: this is the hot path.
        self.clock, self.at, self.budget = clock, now + budget, budget
        self.parent = None  # A server may carry the last request's context over to this one.
        self.troubled = set()
        self.shortened = shortened
        """The request's caller asked for less time than the route's budget."""
        self.errors: tuple[Exception, ...] = ()
        self.failed_at = -math.inf
        """When one of its calls last failed. The handler may be cleaning up after that."""
        self.unhandled: BaseException | None = None
        """The error that the framework says it is answering with a 500."""


def current_request() -> RequestScope | None:
    scope = current.get()
    while scope is not None and scope.parent is not None:
        scope = scope.parent
    return scope if isinstance(scope, RequestScope) else None


def noted(error: Exception) -> Exception:
    """Tell the request, if there is one, of an error that is about to be raised."""
    if request := current_request():
        request.errors = (*request.errors[-63:], error)
        request.failed_at = request.clock()
    return error


def remaining() -> float | None:
    """The seconds left before the deadline, never below zero, or `None` if there is none."""
    scope = current.get()
    left = math.inf if scope is None else scope.left()
    return None if left == math.inf else max(left, 0.0)


HOLD_POLL = 0.02
"""How often a cancellation that has to wait looks again."""
_detached: dict[object, tuple[Scope, object]] = {}
"""Each `detached()` block that is running: the scope that it has left, and its task."""


@contextmanager
def detached() -> Iterator[None]:
    """A block free of the deadline, for work that must finish, such as filling a shared cache.

    Neither the request's budget nor a `deadline()` around it interrupts the block. A task started
    in it stays free.
    """
    block = object()
    if (left := current.get()) is not None:
        try:
            _detached[block] = left, asyncio.current_task()
        except RuntimeError:  # In a thread.
            _detached[block] = left, None
    token = current.set(None)
    try:
        yield
    finally:
        _detached.pop(block, None)
        current.reset(token)


def is_held(scope: Scope, task: object = None) -> bool:
    """Whether a `detached()` block is running inside `scope`: in `task`, or else in any."""
    for left, its_task in _detached.copy().values():
        inner: Scope | None = left
        while inner is not None and inner is not scope:
            inner = inner.parent
        if inner is not None and task in (None, its_task):
            return True
    return False


class Interruption:
    """Cancels the task that made it, and tells that cancellation from anyone else's."""

    __slots__ = ("_others", "struck", "task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        task = asyncio.current_task(loop)
        if task is None:
            raise RuntimeError("onbudget's async code must run inside an asyncio task.")
        self.task = task
        self._others = task.cancelling()
        self.struck = False

    def strike(self) -> None:
        if not self.struck:
            self.struck = True
            self.task.cancel()

    def cancelled_by_others(self) -> bool:
        return self.task.cancelling() - self.struck > self._others

    def withdraw(self) -> bool:
        """Take our cancellation back. True if we struck, and nobody else did."""
        struck, self.struck = self.struck, False
        return struck and self.task.uncancel() <= self._others


class deadline:
    """Give a block of code `seconds`, or less if an outer deadline comes first.

    `with` informs: `remaining()` and every call through onbudget follow it. `async with` also
    interrupts the block, and raises `DeadlineExceeded`. Zero or less has already expired.
    """

    def __init__(self, seconds: Duration) -> None:
        self._budget = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not isinstance(self._budget, int | float) or math.isnan(self._budget):
            raise ConfigError(f"deadline({seconds!r}) needs seconds or a timedelta.")
        self._open = False

    def __enter__(self) -> None:
        if self._open:
            raise RuntimeError("This deadline is in use. Make a new one for each block.")
        self._open = True
        now = clock()
        self._scope = Scope(now, now(), max(self._budget, 0.0), current.get())
        self._token = current.set(self._scope)

    def __exit__(self, *_: object) -> None:
        self._open = False
        current.reset(self._token)

    async def __aenter__(self) -> None:
        self._alarms = alarms()
        self._interruption = Interruption(self._alarms.loop)
        self.__enter__()
        self._wait()

    def _wait(self) -> None:
        self._alarm = self._alarms.set(self._scope.clock() + self._scope.left(), self._ring)

    def _ring(self) -> None:
        # An outer scope may have been lifted since the alarm was set.
        if self._scope.left() > 2 * TICK:
            self._wait()
        elif is_held(self._scope, self._interruption.task):
            self._alarm = self._alarms.set(self._scope.clock() + HOLD_POLL, self._ring)
        else:
            self._interruption.strike()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._alarms.cancel(self._alarm)
        self.__exit__()
        if self._interruption.withdraw() and kind is asyncio.CancelledError:
            budget = format_duration(self._scope.tightest().budget)
            plain = DeadlineExceeded(f"The block ran out of its {budget} budget.")
            # A call that was interrupted has left an error that says what its attempts met.
            raise noted(getattr(error, "onbudget_error", plain)) from error
