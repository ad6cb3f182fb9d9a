"""The blocks with which an app changes the deadline: `deadline()` and `detached()`."""

import asyncio
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from onbudget.deadlines.cancel_scope import CancelScope
from onbudget.deadlines.scope import (
    NEARLY_OVER,
    BlockDeadline,
    DeadlineScope,
    begin_clean_up,
    begin_grace_for_cancellation,
    current_deadline,
)
from onbudget.deadlines.timers import EPSILON, clock, loop_timers
from onbudget.durations import Duration, format_duration
from onbudget.errors import ConfigError, DeadlineExceeded

POLL_INTERVAL = 0.02
"""How often something that cannot be woken looks again, such as a cancellation that has to wait."""

_detached: dict[object, tuple[DeadlineScope, object]] = {}
"""For each running `detached()` block, the scope that it has left and its task."""


@contextmanager
def detached() -> Iterator[None]:
    """A block with no deadline, for work that must finish, such as filling a shared cache.

    Neither the request's budget nor a `deadline()` around the block interrupts it. A task that is
    started in the block has no deadline either.
    """
    block = object()
    if (outer := current_deadline.get()) is not None:
        try:
            _detached[block] = outer, asyncio.current_task()
        except RuntimeError:  # In a thread.
            _detached[block] = outer, None
    token = current_deadline.set(None)
    try:
        yield
    finally:
        _detached.pop(block, None)
        current_deadline.reset(token)


@contextmanager
def no_deadline() -> Iterator[None]:
    """As `detached()`, but it does not delay a cancellation. For the inside of a wait, and for
    starting a pool's background work."""
    token = current_deadline.set(None)
    try:
        yield
    finally:
        current_deadline.reset(token)


def call_with_no_deadline(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with no_deadline():
        return method(*args, **kwargs)


def has_detached_block(scope: DeadlineScope, task: object = None) -> bool:
    """Whether a `detached()` block is running inside `scope`, in `task` or else in any task."""
    for outer, its_task in _detached.copy().values():
        inner: DeadlineScope | None = outer
        while inner is not None and inner is not scope:
            inner = inner.parent
        if inner is not None and task in (None, its_task):
            return True
    return False


class deadline:
    """Give a block of code `seconds`, or less if an outer deadline comes first.

    In a `with` block, `remaining()` and every call through onbudget follow the deadline.
    `async with` also interrupts the block, and raises `DeadlineExceeded`. A deadline of zero or
    less has already passed.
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
        now, budget = clock(), max(self._budget, 0.0)
        self._scope = BlockDeadline(now, now() + budget, budget, current_deadline.get())
        self._token = current_deadline.set(self._scope)

    def __exit__(self, *_: object) -> None:
        self._open = False
        self._scope.ended_in_time = self._scope.at - self._scope.clock() >= NEARLY_OVER
        current_deadline.reset(self._token)

    async def __aenter__(self) -> None:
        self._timers = loop_timers()
        self._cancel_scope = CancelScope(self._timers.loop)
        self.__enter__()
        self._check_in(self._scope.left())

    def _check_in(self, seconds: float) -> None:
        self._timer = self._timers.schedule(self._scope.clock() + seconds, self._on_timer)

    def _on_timer(self) -> None:
        # An outer scope may have been lifted since the timer was set.
        if (left := self._scope.left()) > 2 * EPSILON:
            self._check_in(left)
        elif self._scope.delays_cancellation() or has_detached_block(
            self._scope, self._cancel_scope.task
        ):
            self._check_in(POLL_INTERVAL)
        else:
            begin_grace_for_cancellation(self._scope)
            self._cancel_scope.cancel()

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        self._timers.cancel(self._timer)
        self.__exit__()
        if self._cancel_scope.uncancel() and kind is asyncio.CancelledError:
            budget = format_duration(self._scope.tightest().budget)
            plain = DeadlineExceeded(f"The block ran out of its {budget} budget.")
            begin_clean_up(wait_abandoned=True)
            # A call that was interrupted has attached an error that describes its attempts.
            raise getattr(error, "onbudget_error", plain) from error
