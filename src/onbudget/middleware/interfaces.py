"""Find out which interface an app has, from the arguments that it takes."""

import inspect
from functools import partial
from typing import Any, Literal


def interface_of(app: Any) -> Literal["asgi3", "asgi2", "wsgi"] | None:
    """`None` for anything else, such as a function that makes an app."""
    if not callable(app):
        return None
    if _is_async(app):
        return "asgi3" if takes(app, 3) else None
    if takes_anything(app):
        return "asgi3"
    if takes(app, 1) and not takes(app, 0):
        return "asgi2"
    return "wsgi" if takes(app, 2) else "asgi3" if takes(app, 3) else None


def takes_anything(app: Any) -> bool:
    """A plain function that passes on whatever it gets does not show what it wraps."""
    return takes(app, 0) and takes(app, 32) and not _is_async(app)


def is_factory(app: Any) -> bool:
    return takes(app, 0) and not _is_async(app)


def takes(app: Any, arguments: int) -> bool:
    if not callable(app):
        return False
    try:
        inspect.signature(_called(app)).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # It is built in, and has no signature.
        return arguments == 3
    return True


def _called(app: Any) -> Any:
    if inspect.isroutine(app) or inspect.isclass(app) or isinstance(app, partial):
        return app
    return app.__call__  # It may be an attribute of the instance, as in Sentry's middleware.


def _is_async(app: Any) -> bool:
    while isinstance(app, partial):
        app = app.func
    if inspect.isclass(app):
        return hasattr(app, "__await__")
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(_called(app))
