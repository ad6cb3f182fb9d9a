"""`instrument()`: which libraries we support, and when their hooks are installed."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Self

from onbudget.deadlines.patching import Patches
from onbudget.errors import ConfigError
from onbudget.telemetry.logs import logger

LIBRARIES = {
    "aiohttp": "aiohttp",
    "aiosqlite": "aiosqlite",
    "anthropic": "anthropic",
    "anyio": "anyio",
    "asyncio": "asyncio",
    "asyncpg": "asyncpg",
    "botocore": "botocore",
    "django": "django.db.backends.base.base",
    "grpc": "grpc",
    "http.client": "http.client",
    "httpx": "httpx",
    "httpx2": "httpx2",
    "openai": "openai",
    "psycopg": "psycopg",
    "psycopg2": "psycopg2",
    "psycopg_pool": "psycopg_pool",
    "pymongo": "pymongo",
    "redis": "redis",
    "requests": "requests",
    "s3transfer": "s3transfer.manager",
    "sqlalchemy": "sqlalchemy",
    "sqlite3": "sqlite3",
    "stripe": "stripe",
    "urllib.request": "urllib.request",
    "urllib3": "urllib3",
    "uvloop": "uvloop",
}
"""Each name, with the module after whose import we install its hooks. The integration's file has
the same name, with an underscore in place of a dot."""

NEEDS: dict[str, tuple[str, ...]] = {
    "aiosqlite": ("sqlite3",),
    "anthropic": ("httpx", "httpx2"),
    "asyncio": ("uvloop",),
    "botocore": ("s3transfer", "urllib3"),
    "django": ("psycopg", "psycopg2", "psycopg_pool", "sqlite3"),
    "openai": ("httpx", "httpx2"),
    "psycopg_pool": ("psycopg",),
    "requests": ("urllib3",),
    "sqlalchemy": ("aiosqlite", "asyncpg", "psycopg", "psycopg2", "sqlite3"),
    "stripe": ("aiohttp", "httpx", "httpx2", "requests", "urllib.request"),
    "urllib.request": ("http.client",),
    "urllib3": ("http.client",),
}
"""The libraries in which each one does its waiting. Naming it also names those."""

_lock = threading.RLock()
_enabled: dict[str, Patches | None] = {}
"""The value is `None` until the library has been imported."""


@dataclass
class Instrumentation:
    """What one call of `instrument()` turned on. As a `with` block, it is undone at the end."""

    names: tuple[str, ...]

    def undo(self) -> None:
        """Libraries that an earlier call turned on stay as they are."""
        with _lock:
            names, self.names = self.names, ()
            for name in reversed(names):
                if patches := _enabled.pop(name):
                    patches.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def instrument(*names: str) -> Instrumentation:
    """Make the named libraries obey the deadline, or with no names, all that we support.

    It imports none of them. A library that is imported later gets its hooks then.
    """
    check_names(names)
    with _lock:
        added = tuple(name for name in _with_needs(names or LIBRARIES) if name not in _enabled)
        _enabled.update(dict.fromkeys(added))
    for name in added:
        _watch_import(name)
        if name in _imported:
            _install(name)
    return Instrumentation(added)


def check_names(names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str) or name not in LIBRARIES:
            raise ConfigError(
                f"instrument has no library {name!r}. It has: {', '.join(LIBRARIES)}."
            )


def _with_needs(names: Iterable[str]) -> dict[str, None]:
    return {each: None for name in names for each in (*_with_needs(NEEDS.get(name, ())), name)}


_imported: set[str] = set()


@cache
def _watch_import(name: str) -> None:
    from wrapt import register_post_import_hook

    def on_import(_: object) -> None:
        _imported.add(name)
        _install(name)

    register_post_import_hook(on_import, LIBRARIES[name])


def _install(name: str) -> None:
    # The lock is not held during the imports, because another thread may hold an import lock.
    with _lock:
        if name not in _enabled or _enabled[name] is not None:
            return
        _enabled[name] = patches = Patches()
    try:
        import_module(f"onbudget.integrations.{name.replace('.', '_')}").install(patches)
    except Exception as error:
        patches.undo()
        _report(name, f"{type(error).__name__}: {error}")


@cache
def _report(name: str, cause: str) -> None:
    message = "This version of %s cannot be instrumented, so it does not obey the deadline. %s"
    logger.warning(message, name, cause, extra={"event": "not_instrumented", "library": name})
