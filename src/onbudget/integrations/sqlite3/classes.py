"""The connection and the cursor, which pass each operation through the connection's guard."""

import sqlite3
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, Literal, Self

from onbudget.deadlines.scope import CALL, current_deadline, note_commit
from onbudget.deadlines.watchdog import watchdog
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.sql import ends_transaction
from onbudget.integrations.sqlite3.guard import Guard, Query, RowWatch
from onbudget.integrations.sqlite3.statements import ENDINGS, Verb, commits_implicitly, verb_of

_Base = sqlite3.Cursor
_next_row = _Base.__next__
_ROWS_BEFORE_A_WATCH = 2


def extend(factory: Any, ours: type) -> Any:
    """The user's class with ours beneath it, so that their methods still come first.

    A factory that is a function is left alone, because its class is not known.
    """
    if factory is ours.__base__:
        return ours
    return _combine(factory, ours) if isinstance(factory, type) else factory


@lru_cache(256)
def _combine(theirs: type, ours: type) -> type:
    if issubclass(theirs, ours.__bases__) and not issubclass(theirs, ours):
        with suppress(TypeError):
            return type(theirs.__name__, (theirs, ours), {"__module__": theirs.__module__})
    return theirs


class Cursor(sqlite3.Cursor):
    connection: "Connection"
    __sql: object = None
    __watch: RowWatch | None = None
    __rows = 0

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        return self.__start(sql, verb_of(sql), lambda _: _Base.execute(self, sql, parameters))

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Self:
        def work(query: Query | None) -> None:
            _Base.executemany(self, sql, rows if query is None else _until_cut(rows, query))

        return self.__start(sql, verb_of(sql), work)

    def executescript(self, script: str, /) -> Self:
        connection = self.connection
        if isinstance(script, str) and connection.in_transaction and commits_implicitly(connection):
            Connection.commit(connection)  # sqlite3 would do it, where it could be interrupted.
        verb: Verb = "commit" if ends_transaction(script) else "other"
        try:
            return self.__start(script, verb, lambda _: _Base.executescript(self, script))
        finally:
            connection._onbudget.busy_timeout = None

    def __start(self, sql: object, verb: Verb, work: Callable[[Query | None], object]) -> Self:
        connection = self.connection
        guard = connection._onbudget
        guard.before(verb, connection)
        if guard.lost_rows:
            guard.lost_rows.discard(self)
        self.__sql, self.__watch, self.__rows = sql, None, 0
        has_rows = False
        try:
            if current_deadline.get() is None or verb in ENDINGS or not connection._onbudget_active:
                with guard.turn:
                    guard.unfinished[self] = None
                work(None)
                if verb == "savepoint_end" and not connection.in_transaction:
                    note_commit()  # Releasing the outermost savepoint commits.
            else:
                query = Query(guard, connection, sql, verb)
                if query.kind == CALL and verb in ("write", "other"):
                    note_commit()  # It commits by itself.
                # That pragma must show or change the user's own timeout, and not ours.
                locks = verb not in ("pragma", "other") or "busy_timeout" not in str(sql).lower()
                guard.run(query, self, partial(work, query), locks=locks)
            has_rows = self.description is not None
        finally:
            if not has_rows:
                guard.unfinished.pop(self, None)
            if verb == "pragma":
                guard.busy_timeout = None
        return self

    def __fetch(self, work: Callable[[], Any]) -> Any:
        connection = self.connection
        guard = connection._onbudget
        if guard.lost_rows and self in guard.lost_rows:
            self.__query().raise_cut()
        has_deadline = current_deadline.get() is not None and connection._onbudget_active
        if not has_deadline or self not in guard.unfinished:
            return work()
        try:
            return guard.run(self.__query(), self, work, locks=False)
        except DeadlineExceeded:
            # A traceback may keep this cursor alive, and with it a lock on the database.
            if guard.turn.acquire(blocking=False):
                try:
                    guard.end_rows(self)
                finally:
                    guard.turn.release()
            raise

    def __query(self) -> Query:
        return Query(self.connection._onbudget, self.connection, self.__sql, verb_of(self.__sql))

    def __finished(self) -> None:
        self.__watch = None
        self.connection._onbudget.unfinished.pop(self, None)

    def __next__(self) -> Any:
        scope, watch = current_deadline.get(), self.__watch
        guard = self.connection._onbudget
        try:
            if guard.lost_rows and self in guard.lost_rows:
                self.__query().raise_cut()
            if scope is None:
                return _next_row(self)
            if watch is not None and watch.scope is scope and guard.turn.acquire(False):
                try:
                    watch.query.had_transaction = self.connection.in_transaction
                    watch.in_row = True
                    if watch.scope is not None:
                        return _next_row(self)
                finally:
                    watch.in_row = False
                    try:
                        if watch.scope is None:
                            self.__end_watch(watch)
                    finally:
                        guard.turn.release()
            row = self.__fetch(partial(_next_row, self))
        except (StopIteration, sqlite3.OperationalError) as error:
            if not isinstance(error, DeadlineExceeded):
                self.__finished()
            raise
        self.__rows += 1
        if self.__rows >= _ROWS_BEFORE_A_WATCH and (query := guard.unfinished.get(self)):
            self.__watch = None if query.was_cut else RowWatch(query)
        return row

    def __end_watch(self, watch: RowWatch) -> None:
        watchdog.remove(watch)
        self.__watch = None
        if watch.query.was_cut:
            watch.query.guard.recover(watch.query, self, failed=True)
            watch.query.guard.end_rows(self)
            self.__query().raise_cut()

    def fetchone(self) -> Any:
        try:
            return Cursor.__next__(self)
        except StopIteration:
            return None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        size = self.arraysize if size is None else size
        rows: list[Any] = self.__fetch(partial(_Base.fetchmany, self, size))
        if len(rows) < size:
            self.__finished()
        return rows

    def fetchall(self) -> list[Any]:
        rows: list[Any] = self.__fetch(partial(_Base.fetchall, self))
        self.__finished()
        return rows

    def close(self) -> None:
        super().close()
        self.__finished()


def _until_cut(rows: Iterable[Any], query: Query) -> Iterator[Any]:
    """Each row is a statement of its own, which is usually too short for an interrupt to hit."""
    for row in rows:
        if query.was_cut:
            raise sqlite3.OperationalError("interrupted")
        yield row


class Connection(sqlite3.Connection):
    _onbudget: Guard
    _onbudget_active = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)  # A subclass may call sqlite3's `__init__` and skip ours.
        vars(self)["_onbudget"] = Guard(self)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # A second call clears the attributes.
        vars(self)["_onbudget"] = Guard(self)

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        return super().cursor(extend(factory, Cursor))

    def execute(self, sql: str, parameters: Any = (), /) -> Cursor:
        return super().cursor(Cursor).execute(sql, parameters)

    def executemany(self, sql: str, rows: Iterable[Any], /) -> Cursor:
        return super().cursor(Cursor).executemany(sql, rows)

    def executescript(self, script: str, /) -> Cursor:
        return super().cursor(Cursor).executescript(script)

    def commit(self) -> None:
        with self._onbudget.turn:
            self._onbudget.before("commit", self)
            super().commit()

    def rollback(self) -> None:
        with self._onbudget.turn:
            self._onbudget.before("rollback", self)
            super().rollback()

    def __exit__(self, kind: Any, error: Any, traceback: Any, /) -> Literal[False]:
        with self._onbudget.turn:
            self._onbudget.before("commit" if kind is None else "rollback", self)
            return super().__exit__(kind, error, traceback)
