"""The errors that end a call, and the status that each becomes when a handler lets it go."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onbudget.core.attempt import Attempt


class ConfigError(ValueError):
    """A setting, file or argument is wrong. The message names the place and the remedy."""


class Error(Exception):
    """One of our limits ended a call. `limit` names it; `attempts` says what each attempt met."""

    def __init__(
        self,
        message: str = "",
        *,
        limit: str = "budget",
        attempts: Sequence[Attempt] = (),
    ) -> None:
        Exception.__init__(self, message)
        self.limit = limit
        self.attempts = tuple(attempts)

    def __reduce__(self) -> tuple[object, ...]:
        # Attempts hold a clock and live scopes. Their story is in the message.
        kind = next(kind for kind in type(self).__mro__ if kind.__module__ == __name__)
        return kind, self.args, {"limit": self.limit}


class DeadlineExceeded(Error, TimeoutError):
    """Time ran out. `limit` is "budget", "total", "ladder" or "headers"."""

    onbudget_status = 504


class CircuitOpen(Error):
    """The dependency has been failing every call, so this one was not sent."""

    onbudget_status = 503


class PoolFull(Error):
    """There was no room on our side for one more call. The dependency is not at fault."""

    onbudget_status = 503


def claim(error: BaseException, status: int) -> None:
    """Mark an HTTP library's own error as the end of one of our calls."""
    error.onbudget_status = status  # type: ignore[attr-defined]


def status_for(error: BaseException | None) -> int | None:
    """The status for an error that a handler did not catch, or `None` if it is not ours."""
    if isinstance(error, BaseExceptionGroup):
        statuses = [status_for(member) for member in error.exceptions]
        return None if None in statuses else statuses[0]
    return getattr(error, "onbudget_status", None)
