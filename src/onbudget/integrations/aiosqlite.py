"""aiosqlite runs sqlite3 in a thread of its own, to which we pass the deadline."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import aiosqlite

from onbudget.deadlines.patching import Patches
from onbudget.private_names import require


def install(patches: Patches) -> None:
    require("aiosqlite", (aiosqlite.Connection, "_execute"))  # Every operation goes through it.
    patches.wrap(aiosqlite.Connection, "_execute", _execute)


def _execute(execute: Any, connection: Any, work: Callable[..., Any], /, *a: Any, **k: Any) -> Any:
    return execute(connection, copy_context().run, partial(work, *a, **k))
