"""sqlite3. Its classes cannot be changed, so `connect` makes connections of a subclass."""

import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any

from onbudget.deadlines.patching import Patches
from onbudget.integrations.sqlite3.classes import Connection, extend
from onbudget.integrations.sqlite3.guard import read_busy_timeout, set_busy_timeout

_FACTORY_POSITION = 5


def install(patches: Patches) -> None:
    with closing(sqlite3.Connection(":memory:")) as probe:
        set_busy_timeout(probe, 7)
        if read_busy_timeout(probe) != 7:
            raise ImportError(f"SQLite {sqlite3.sqlite_version} ignores our busy timeout.")

    def connect(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > (at := _FACTORY_POSITION):
            args = (*args[:at], extend(args[at], Connection), *args[at + 1 :])
        else:
            kwargs["factory"] = extend(kwargs.get("factory", sqlite3.Connection), Connection)
        return method(*args, **kwargs)

    patches.wrap(sqlite3, "connect", connect, always=True)
    patches.wrap(sqlite3.dbapi2, "connect", connect, always=True)
    patches.set(Connection, "_onbudget_active", True)
