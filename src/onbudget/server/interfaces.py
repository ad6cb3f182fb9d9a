"""Tell which interface an app has, from the arguments that it takes."""

import inspect
from typing import Any, Literal


def interface_of(app: Any) -> Literal["asgi3", "asgi2", "wsgi"] | None:
    """`None` for anything else, such as a function that makes an app."""
    if not callable(app):
        return None
    # `__call__` may be an attribute of the instance, as in Sentry's middleware.
    call = app if inspect.isroutine(app) or inspect.isclass(app) else app.__call__
    if inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(call):
        return "asgi3" if _takes(call, 3) else None
    if _takes(call, 2) and not (_takes(call, 3) and _takes(call, 1)):
        return "wsgi"
    if _takes(call, 3):
        return "asgi3"
    return "asgi2" if _takes(call, 1) and not _takes(call, 0) else None


def _takes(call: Any, arguments: int) -> bool:
    try:
        inspect.signature(call).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # It is built in, and has no signature.
        return arguments == 3
    return True
