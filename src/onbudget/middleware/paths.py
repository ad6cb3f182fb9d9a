"""Read a request's path as the app's router does."""

import re

from onbudget.middleware import frameworks
from onbudget.middleware.asgi import Scope

_SLASHES = re.compile("//+")


def strip_root(scope: Scope, root: str | None = None) -> str:
    """The request's path without `root`, or else without the scope's `root_path`."""
    path: str = scope["path"]
    root = (root or scope.get("root_path") or "").rstrip("/")
    return path[len(root) :] if root and (path + "/").startswith(root + "/") else path


class Paths:
    """How one app reads a request's path."""

    def __init__(self, app: object) -> None:
        self._root, self._merges = frameworks.root_path(app), frameworks.merges_slashes(app)
        self.is_hidden = frameworks.is_hidden(app)

    def learn_from(self, app: object) -> None:
        """A wrapper hid `app` from us, but it has now put itself in the scope of a request."""
        self._root = self._root or frameworks.root_path(app)

    def routed(self, scope: Scope) -> str:
        """The path as the app's router sees it, without a trailing slash."""
        path = strip_root(scope, self._root)
        if self._merges and "//" in path:
            path = _SLASHES.sub("/", path)
        return path.rstrip("/") or "/"
