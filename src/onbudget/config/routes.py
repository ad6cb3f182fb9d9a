"""Find the `[routes]` table that applies to a request."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from onbudget.config.settings import RouteSettings
from onbudget.errors import ConfigError


class Route(NamedTuple):
    name: str | None
    """The key as written, such as "GET /orders/{id}". It is `None` if no table applies."""
    settings: RouteSettings


UNLISTED = Route(None, RouteSettings())
_PLACEHOLDER = re.compile(r"\{([a-zA-Z_]\w*)(:path)?\}", re.ASCII)


class RouteTable:
    """Keys are "METHOD /path" or "/path", with Starlette's `{name}` and `{name:path}`.

    A path with no parameters has priority. The others are tried in the order of the file.
    """

    def __init__(self, routes: Mapping[str, RouteSettings], place: str = "routes") -> None:
        self._exact: dict[tuple[str | None, str], Route] = {}
        self._patterns: list[tuple[str | None, re.Pattern[str], Route]] = []
        self.is_empty = not routes
        for key, settings in routes.items():
            method, path, pattern = _parse(key, place)
            if "{" in path:
                self._patterns.append((method, pattern, Route(key, settings)))
            else:
                self._exact[method, path] = Route(key, settings)

    def match(self, requested: str, path: str) -> Route:
        # Frameworks answer HEAD with the GET handler, so the limits of GET apply to HEAD too.
        methods = ("HEAD", "GET", None) if requested == "HEAD" else (requested, None)
        for method in methods:
            if route := self._exact.get((method, path)):
                return route
        for method, pattern, route in self._patterns:
            if method in methods and pattern.match(path):
                return route
        return UNLISTED


def _parse(key: str, place: str) -> tuple[str | None, str, re.Pattern[str]]:
    try:
        method, _, path = key.strip().rpartition(" ")
        method = method.strip().upper()
        if not re.fullmatch(r"[A-Z]*", method) or not re.fullmatch(r"/[^?*<]*", path):
            raise ValueError
        path = path.rstrip("/") or "/"
        return method or None, path, _compile(path)
    except (ValueError, AssertionError, re.error):
        raise ConfigError(
            f'{place} {key!r} is not a route. Write it as "POST /reports", "GET /orders/{{id}}" '
            'or "/files/{rest:path}".'
        ) from None


def _compile(path: str) -> re.Pattern[str]:
    parts = []
    for segment in path.split("/"):
        if (found := _PLACEHOLDER.fullmatch(segment)) and path.count(":path}") < 2:
            parts.append(f"(?P<{found[1]}>{'.*' if found[2] else '[^/]+'})")
        elif "{" not in segment:
            parts.append(re.escape(segment))
        else:
            # Rarer forms, such as {id:int} or the app's own converter, are left to Starlette.
            from starlette.routing import compile_path

            return compile_path(path)[0]
    return re.compile("/".join(parts) + r"\Z")
