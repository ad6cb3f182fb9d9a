"""The functions with which a user extends a call: `on_attempt=` and `retry_if=`."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from onbudget.errors import ConfigError
from onbudget.outcomes import Attempt
from onbudget.retries.call import Call
from onbudget.telemetry import logs

OnAttempt: TypeAlias = Callable[[Attempt], object]

CANNOT_AWAIT = "Sync code cannot await retry_if. Make it a plain function that returns a bool."


class Listener:
    """Follows one call. Spans, metrics and the attempt log are each one."""

    def on_attempt(self, attempt: Attempt) -> None:
        """An attempt has ended. Attempts that overlap may end in any order."""

    def on_end(self, call: Call) -> None:
        """The call has ended, and all its attempts have been reported."""


@dataclass(frozen=True)
class Hooks:
    on_attempt: OnAttempt | None = None
    retry_if: Callable[[Any], object] | None = None

    def __post_init__(self) -> None:
        for name, hook in vars(self).items():
            if hook is not None and not callable(hook):
                raise ConfigError(f"{name} = {hook!r} must be a function with one argument.")
        if is_async(self.on_attempt):
            raise ConfigError("on_attempt is not awaited. Write it with `def`, not `async def`.")

    def refuse_async(self) -> None:
        if is_async(self.retry_if):
            raise ConfigError(CANNOT_AWAIT)

    def report(self, attempt: Attempt) -> None:
        try:
            if self.on_attempt is not None:
                self.on_attempt(attempt)
        except Exception as error:  # If we raised it, the caller would lose the result of a write.
            message = "on_attempt raised an error. The call is not affected."
            logs.throttled(
                logging.ERROR, "hook_failed", message, cause=error, dependency=attempt.dependency
            )


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
