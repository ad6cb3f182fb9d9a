"""Read a request's path as the app's router does, and name its route for metrics and logs."""

import re
import sys
from collections.abc import Iterator
from typing import Any

from onbudget.middleware.asgi import Scope
from onbudget.middleware.frameworks import all_layers, is_hidden, layers, merges_slashes, root_path

_REST = "/{path}"
"""Stands for everything under a mount, as it does in Starlette and FastAPI."""
_CONVERTER = re.compile(r":\w+\}")
_SLASHES = re.compile("//+")


def strip_root(scope: Scope, root: str | None = None) -> str:
    """The request's path without `root`, or else without the scope's `root_path`."""
    path: str = scope["path"]
    root = (root or scope.get("root_path") or "").rstrip("/")
    return path[len(root) :] if root and (path + "/").startswith(root + "/") else path


class Paths:
    """How one app reads a request's path."""

    def __init__(self, app: object) -> None:
        self._root, self._merges = root_path(app), merges_slashes(app)
        self.is_hidden = is_hidden(app)

    def learn_from(self, app: object) -> None:
        """A wrapper hid `app` from us, but it has now put itself in the scope of a request."""
        self._root = self._root or root_path(app)

    def routed(self, scope: Scope) -> str:
        """The path as the app's router sees it, without a trailing slash."""
        path = strip_root(scope, self._root)
        if self._merges and "//" in path:
            path = _SLASHES.sub("/", path)
        return path.rstrip("/") or "/"


def route_template(scope: Scope, listed: str | None) -> str | None:
    """Such as "/orders/{id}", from the framework or else from the key that is `listed` under
    `[routes]`. It has the prefixes of routers and mounts, but no root path, and no ids."""
    # Starlette adds what the mounts matched to `root_path`, but with the caller's values in it.
    root = scope.get("app_root_path")
    mounted = "" if root is None else scope.get("root_path", "")[len(root) :]
    prefix, own = _match_mounts(scope.get("router"), mounted), _starlette_route(scope)
    if (handler := scope.get("route_handler")) is not None and prefix is not None:
        if getattr(handler, "is_mount", False):
            prefix += _litestar_mount(scope, handler)
        else:
            own = scope.get("path_template")
    if own and prefix is not None:
        return prefix + own
    if listed:
        return _CONVERTER.sub("}", listed.rpartition(" ")[2])
    return prefix + _REST if prefix else None


def _starlette_route(scope: Scope) -> str | None:
    """The template within the innermost mount. The scope may still hold an outer router's route."""
    if (endpoint := scope.get("endpoint")) is None:
        return None
    # FastAPI keeps the prefixes of included routers apart from the route.
    included = scope.get("fastapi", {}).get("effective_route_context")
    for route in (getattr(included, "starlette_route", None) or included, scope.get("route")):
        if getattr(route, "endpoint", None) is endpoint:
            return getattr(route, "path_format", None)
    # FastAPI and older versions of Starlette do not record a plain route, such as /docs.
    path = strip_root(scope) or "/"
    for layer in all_layers(scope.get("router")):
        for route in getattr(layer, "routes", ()):
            if getattr(route, "endpoint", None) is endpoint and route.path_regex.match(path):
                return str(route.path_format)
    return None


def _match_mounts(app: Any, path: str) -> str | None:
    """The template of the mounts that matched `path`, or `None` if we cannot find them."""
    if not path:
        return ""
    for route in _routes(app):
        if not hasattr(route, "routes"):
            continue
        own, rest = "", path  # A `Host` takes nothing from the path.
        if pattern := getattr(route, "path_regex", None):
            if not (match := pattern.match(path + "/")):
                continue
            own, rest = route.path_format.removesuffix(_REST), f"/{match['path']}"[:-1]
        if (inner := _match_mounts(route.app, rest)) is not None:
            return own + inner
    return None


def _routes(app: Any) -> Iterator[Any]:
    routes = next((layer.routes for layer in layers(app) if hasattr(layer, "routes")), ())
    yield from routes
    # The routes of included routers come last, because listing them takes much longer.
    if flatten := getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", None):
        yield from flatten([route for route in routes if not hasattr(route, "path")])


def _litestar_mount(scope: Scope, handler: Any) -> str:
    """For a mount, Litestar's `path_template` is that of another route."""
    for route in getattr(scope.get("litestar_app"), "routes", ()):
        if getattr(route, "route_handler", None) is handler:
            return str(route.path_format).rstrip("/")
    return ""
