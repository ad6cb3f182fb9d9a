"""Find the `[routes]` table that a request falls under."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from starlette.routing import compile_path

from onbudget.config.settings import RouteSettings
from onbudget.errors import ConfigError


class Route(NamedTuple):
    name: str | None
    """The key as written, such as "GET /orders/{id}". `None` for a request under no route."""
    settings: RouteSettings


UNLISTED = Route(None, RouteSettings())


class RouteTable:
    """Keys are "METHOD /path" or "/path", with Starlette's `{name}` and `{name:path}`.

    A path with no parameters wins. Among the others, the first written does.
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

    def match(self, asked: str, path: str) -> Route:
        # Frameworks answer HEAD with the GET handler, so it must not slip past that one's limits.
        methods = ("HEAD", "GET", None) if asked == "HEAD" else (asked, None)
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
        return method or None, path, compile_path(path)[0]
    except (ValueError, AssertionError):
        raise ConfigError(
            f'{place} {key!r} is not a route. Write it as "POST /reports", "GET /orders/{{id}}" '
            'or "/files/{rest:path}".'
        ) from None
