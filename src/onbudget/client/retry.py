"""`@retry`: the rules of a call round any function."""

import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias, TypeVar, cast, overload

from onbudget.client.drivers import refuse_hedge, run_async, run_sync
from onbudget.client.work import AsyncWork, SyncWork, Work
from onbudget.core.alarms import alarms
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.call import Call
from onbudget.core.dependency import Dependency
from onbudget.core.errors import ConfigError, DeadlineExceeded, status_for
from onbudget.core.policy import Policy

F = TypeVar("F", bound=Callable[..., Any])
On: TypeAlias = type[Exception] | tuple[type[Exception], ...] | Callable[[Exception], bool]

_TRANSIENT = (ConnectionError, TimeoutError)


@overload
def retry(policy: Policy | None = None, *, on: On = _TRANSIENT) -> Callable[[F], F]: ...
@overload
def retry(policy: F, /) -> F: ...
def retry(policy: Any = None, *, on: On = _TRANSIENT) -> Any:
    """Run a function under `policy`, and try again when it raises one of `on`.

    `on` is an exception class, a tuple of them, or a predicate. An async function is cancelled
    at its limit. A sync one is never abandoned: it reads its limit from `remaining()`.
    """
    if inspect.isroutine(policy):
        return retry(on=on)(policy)
    if policy is None:
        policy = Policy()
    if not isinstance(policy, Policy):
        raise ConfigError(f"@retry takes a Policy, not {policy!r}.")
    wanted = _predicate(on)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        name = getattr(function, "__qualname__", type(function).__qualname__)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"@retry cannot repeat {name}: a generator has handed out its items.")
        dependency = Dependency(name, policy)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            timers = alarms()
            work = _AsyncFunction(function, args, kwargs, name, wanted)
            return await run_async(Call(policy, dependency, timers.clock), work, timers)

        def call_sync(*args: Any, **kwargs: Any) -> Any:
            work = _SyncFunction(function, args, kwargs, name, wanted)
            return run_sync(Call(policy, dependency, time.monotonic), work)

        if any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            return functools.wraps(function)(call_async)
        refuse_hedge(policy)
        return functools.wraps(function)(call_sync)

    return decorate


def _predicate(on: object) -> Callable[[Exception], bool]:
    kinds = on if isinstance(on, tuple) else (on,)
    if all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        return lambda error: isinstance(error, kinds)
    if callable(on) and not isinstance(on, type):
        return cast(Callable[[Exception], bool], on)
    raise ConfigError(f"on = {on!r} must be an exception class, a tuple of them or a predicate.")


class _Function(Work[Any]):
    __slots__ = ("_args", "_function", "_kwargs", "_name", "_wanted")

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str,
        wanted: Callable[[Exception], bool],
    ) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._name, self._wanted = name, wanted

    def subject(self, *, redacted: bool = False) -> str:
        return f"{self._name}()"

    def blame(self, error: Exception, attempt: Attempt) -> Failure | None:
        # A call inside the function ran into this attempt's limit, which is ours to handle.
        if isinstance(error, DeadlineExceeded) and attempt.left() <= 0:
            return Failure(type(error).__name__, timed_out=True)
        # The name alone: the text of a database's error may hold a query or a password.
        return Failure(type(error).__name__) if self._wanted(error) else None

    def is_answer(self, error: Exception) -> bool:
        # Such as "no such row". A call inside the function that failed is no answer.
        return status_for(error) is None


class _AsyncFunction(_Function, AsyncWork[Any]):
    __slots__ = ()

    def send(self, attempt: Attempt) -> Awaitable[Any]:
        return self._function(*self._args, **self._kwargs)  # type: ignore[no-any-return]


class _SyncFunction(_Function, SyncWork[Any]):
    __slots__ = ()

    def send(self, attempt: Attempt) -> Any:
        result = self._function(*self._args, **self._kwargs)
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                f"{self._name}() returns a coroutine, whose failures @retry would never see. "
                "Decorate an `async def` that awaits it."
            )
        return result
