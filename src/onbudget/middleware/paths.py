"""Read a request's path as the app's router does."""

import re

from onbudget.middleware import frameworks
from onbudget.middleware.asgi import Scope

_SLASHES = re.compile("//+")


class Paths:
    """How an app reads a request's path."""

    def __init__(self, app: object) -> None:
        self._root, self._merges = frameworks.root_path(app), frameworks.merges_slashes(app)
        self.is_hidden = frameworks.is_hidden(app)

    def learn_from(self, app: object) -> None:
        """`app` has put itself in the scope of a request, from behind a wrapper that hid it."""
        self._root = self._root or frameworks.root_path(app)

    def routed(self, scope: Scope) -> str:
        """The path as the app's router sees it, less any trailing slash."""
        path: str = scope["path"]
        root = (self._root or scope.get("root_path") or "").rstrip("/")
        if root and (path == root or path.startswith(root + "/")):
            path = path[len(root) :]
        if self._merges and "//" in path:
            path = _SLASHES.sub("/", path)
        return path.rstrip("/") or "/"
