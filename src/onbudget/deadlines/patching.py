"""Put a hook around a method of another library."""

from collections.abc import Callable
from functools import cache, wraps
from inspect import iscoroutinefunction
from typing import Any


@cache
def wrap_method(owner: type, name: str, hook: Callable[..., Any]) -> None:
    """From now on, a call of the method goes to `hook(method, *args, **kwargs)`.

    `method` is what was there before, which may be Sentry's or OpenTelemetry's wrapper. The same
    hook is never added twice.
    """
    method = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return hook(method, *args, **kwargs)

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        return await hook(method, *args, **kwargs)

    setattr(owner, name, wraps(method)(async_wrapper if iscoroutinefunction(method) else wrapper))
