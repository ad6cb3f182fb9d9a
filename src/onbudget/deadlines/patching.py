"""Put hooks around the methods of other libraries, and take them away again."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import iscoroutinefunction
from typing import Any, TypeAlias

from onbudget.deadlines.scope import current_deadline

Hook: TypeAlias = Callable[..., Any]

_INHERITED = object()


class Patches:
    """A group of changes to other libraries."""

    def __init__(self) -> None:
        self.active = True
        """False after `undo`. Code of ours that a library still refers to must then do nothing."""
        self._undo_steps: list[Callable[[], object]] = []

    def wrap(
        self,
        owner: Any,
        name: str,
        hook: Hook,
        *,
        always: bool = False,
        packed: bool = False,
        eager: bool = False,
    ) -> None:
        """Inside a deadline, or `always`, a call of the method is `hook(method, *args, **kwargs)`.

        `method` is what was there before, which may be Sentry's or OpenTelemetry's wrapper.
        With `packed` it is `hook(method, args, kwargs)`, which costs less on a busy path.
        `eager` saves a coroutine, for a private method whose callers all await it at once.
        """
        method = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if (always or current_deadline.get() is not None) and self.active:
                return hook(method, args, kwargs) if packed else hook(method, *args, **kwargs)
            return method(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            if (always or current_deadline.get() is not None) and self.active:
                return await (
                    hook(method, args, kwargs) if packed else hook(method, *args, **kwargs)
                )
            return await method(*args, **kwargs)

        chosen = async_wrapper if iscoroutinefunction(method) and not eager else wrapper
        self.set(owner, name, wraps(method)(chosen))

    def set(self, owner: Any, name: str, value: object) -> None:
        before = vars(owner).get(name, _INHERITED)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # Somebody has wrapped ours since, and restoring would remove theirs.
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        setattr(owner, name, value)
        self.on_undo(restore)

    def on_undo(self, step: Callable[[], object]) -> None:
        self._undo_steps.append(step)

    def undo(self) -> None:
        self.active = False
        while self._undo_steps:
            self._undo_steps.pop()()


@cache
def wrap_method(owner: type, name: str, hook: Hook) -> None:
    """Wrap a method for the life of the process. The same hook is never added twice."""
    Patches().wrap(owner, name, hook, always=True)
