"""Inspect an app: find its parts by its public attributes, and its interface by its arguments.

Nothing here imports a framework that the app has not imported.
"""

import inspect
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from starlette.routing import Host, Mount, Route, Router

_MAX_DEPTH = 64
_WRAPPED = ("app", "other_asgi_app", "__wrapped__")
"""Where a wrapper keeps its app: by convention, in Socket.IO, and after `functools.wraps`."""


def is_a(part: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and isinstance(part, kind)


def is_starlette(part: object) -> bool:
    return is_a(part, "starlette.applications", "Starlette")


def layers(app: Any) -> Iterator[Any]:
    """`app` and what it wraps, down to a router."""
    for _ in range(_MAX_DEPTH):
        if app is None:
            return
        yield app
        if isinstance(app, Router):
            return
        app = _wrapped_by(app)


def _wrapped_by(app: Any) -> Any:
    if is_starlette(app):  # It builds its middleware stack on its first call.
        return app.middleware_stack or app.router
    if is_a(app, "channels.routing", "ProtocolTypeRouter"):
        return app.application_mapping.get("http")
    for name in _WRAPPED:
        if (inner := getattr(app, name, None)) is not None:
            return inner
    return None


def all_layers(app: Any, depth: int = 0) -> Iterator[Any]:
    """`layers`, and those of every mounted app and of every route."""
    for layer in layers(app):
        yield layer
        if isinstance(layer, Router) and depth < 8:
            for route in layer.routes:
                if isinstance(route, Mount | Host) or type(route) is Route:
                    yield from all_layers(route.app, depth + 1)


def is_hidden(app: Any) -> bool:
    """Whether there may be a Starlette app in `app` that `layers` does not find."""
    *_, last = layers(app)
    return not (isinstance(last, Router) or _is_django(last))


def root_path(app: Any) -> str | None:
    """The prefix that the app takes off a path, in place of the one that the server gives."""
    for layer in layers(app):
        if is_starlette(layer):
            return getattr(layer, "root_path", None) or None
        if _is_django(layer):
            return sys.modules["django.conf"].settings.FORCE_SCRIPT_NAME or None
    return None


def merges_slashes(app: Any) -> bool:
    """Whether `//login` may reach the handler of `/login`, as it does in Flask and Litestar."""
    *_, last = layers(app)
    if not isinstance(last, Router):
        return not _is_django(last)
    mounted = (route.app for route in last.routes if isinstance(route, Mount | Host))
    return any(
        merges_slashes(each)
        for each in mounted
        if each is not app and not is_a(each, "starlette.staticfiles", "StaticFiles")
    )


def _is_django(part: object) -> bool:
    return is_a(part, "django.core.handlers.asgi", "ASGIHandler")


def interface_of(app: Any) -> Literal["asgi3", "asgi2", "wsgi"] | None:
    """`None` for anything else, such as a function that makes an app."""
    if not callable(app):
        return None
    if is_async(app):
        return "asgi3" if takes(app, 3) else None
    if takes_anything(app):
        return "asgi3"
    if takes(app, 1) and not takes(app, 0):
        return "asgi2"
    return "wsgi" if takes(app, 2) else "asgi3" if takes(app, 3) else None


def takes_anything(app: Any) -> bool:
    """A plain function that passes on whatever it gets does not show what it wraps."""
    return takes(app, 0) and takes(app, 32) and not is_async(app)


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


def is_async(app: Any) -> bool:
    while isinstance(app, partial):
        app = app.func
    if inspect.isclass(app):
        return hasattr(app, "__await__")
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(_called(app))
