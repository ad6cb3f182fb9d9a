"""Stop a statement on an SQLite connection, and no other statement.

We use `interrupt()`. A progress handler would replace the user's own, and it needs the GIL while it
holds SQLite's mutex, which deadlocks a connection that threads share. But an interrupt stays in
force until every statement on the connection has ended, it does not end a wait for a lock, and it
makes a write roll back its whole transaction. The guard deals with all three.
"""

import math
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn
from weakref import WeakKeyDictionary, WeakSet, ref

from onbudget.deadlines.aborting import SyncWait
from onbudget.deadlines.scope import DeadlineScope, in_a_write, note_commit
from onbudget.deadlines.waits import SHORTEST_WAIT, deadline_error
from onbudget.deadlines.watchdog import watchdog
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.sqlite3.statements import Verb, kind_of

_REPEAT = 0.002
"""An interrupt is lost if it comes between two statements, so it is sent again."""
_ROW_WATCH = 0.01
_ROLLED_BACK = "The transaction was rolled back when a deadline cut one of its statements."


def read_busy_timeout(connection: sqlite3.Connection) -> int:
    cursor = sqlite3.Cursor(connection)  # It does not get the connection's `row_factory`.
    rows = cursor.execute("PRAGMA busy_timeout").fetchall()
    return int(rows[0][0]) if rows else 0


def set_busy_timeout(connection: sqlite3.Connection, milliseconds: int) -> None:
    """Calling a connection only compiles the SQL, which is when this pragma takes effect. Unlike
    `execute`, that does not push the user's statements out of the cache."""
    sqlite3.Connection.__call__(connection, f"PRAGMA busy_timeout={milliseconds}")


class Query(SyncWait):
    error = deadline_error(sqlite3.OperationalError)
    timeouts = (sqlite3.OperationalError,)
    has_turn = sent_interrupt = had_transaction = False

    def __init__(self, guard: "Guard", connection: sqlite3.Connection, sql: object, verb: Verb):
        super().__init__("a query", kind_of(verb, connection), sql if type(sql) is str else None)
        self.guard, self.verb = guard, verb

    def abort(self, since_cut: float) -> float:
        connection = self.guard.connection()
        if self.has_turn and connection is not None and self.guard.harms_nobody(self):
            self.sent_interrupt = True
            with suppress(sqlite3.ProgrammingError):  # It has been closed.
                sqlite3.Connection.interrupt(connection)
        return _REPEAT

    def raise_cut(self) -> NoReturn:
        """Report a cut that happened while no `with` block was open."""
        with self:
            self.was_cut = True
            raise sqlite3.OperationalError("interrupted")


class RowWatch:
    """A wait for each row would cost ten times as much as the row. So after one such wait, rows are
    fetched without any until the watchdog next looks. It keeps looking while a row is under way."""

    in_row = False

    def __init__(self, query: Query) -> None:
        self.query = query
        self.scope: DeadlineScope | None = query.scope
        """`None` once the next row needs a wait of its own."""
        watchdog.add(self, _ROW_WATCH)

    def on_due(self, now: float) -> float | None:
        self.scope = None  # The thread sets `in_row` and then reads this, so one sees the other.
        if not self.in_row:
            return None
        if (left := self.query.left()) >= SHORTEST_WAIT:
            return min(left, _ROW_WATCH)
        self.query.was_cut = True
        return self.query.abort(0.0)


class Guard:
    """What we know about one connection."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = ref(connection)
        self.turn = threading.RLock()
        """Held by an operation that may be interrupted, so that no other thread starts one."""
        self.unfinished: WeakKeyDictionary[sqlite3.Cursor, Query | None] = WeakKeyDictionary()
        """The cursors that are running or may have more rows, each with its latest wait."""
        self.lost_rows: WeakSet[sqlite3.Cursor] | None = None
        """The cursors that an interrupt has ended. They must not seem to have run out of rows."""
        self.rolled_back = False
        """A cut has rolled back the user's transaction, and an empty one stands in its place."""
        self.busy_timeout: int | None = None
        """The user's own, in milliseconds, or `None` if it may have changed."""

    def harms_nobody(self, query: Query) -> bool:
        """Whether the time is also up for each other cursor that an interrupt would end."""
        cursors = (each() for each in self.unfinished.keyrefs())
        queries = [self.unfinished.get(cursor, query) for cursor in cursors if cursor is not None]
        return all(each is query or (each and each.left() < SHORTEST_WAIT) for each in queries)

    def run(
        self, query: Query, cursor: sqlite3.Cursor, work: Callable[[], Any], *, locks: bool
    ) -> Any:
        """`locks` says that `work` may wait for a lock on the database, which a fetch does not."""
        connection, failed, own_timeout = cursor.connection, True, 0
        try:
            with query:
                while not self.turn.acquire(True, _REPEAT):
                    if query.was_cut:
                        raise sqlite3.OperationalError("interrupted")
                self.unfinished[cursor] = query
                query.has_turn = True
                query.had_transaction = connection.in_transaction
                if locks:
                    own_timeout = self._limit_lock_wait(connection, query)
                result = work()
            failed = False
            return result
        except DeadlineExceeded:
            if not query.has_turn:
                self._after_refusal(query, cursor)
            raise
        finally:
            if query.has_turn:
                try:
                    if query.was_cut:
                        self.recover(query, cursor, failed=failed)
                    if own_timeout:
                        set_busy_timeout(connection, own_timeout)
                finally:
                    self.turn.release()

    def _after_refusal(self, query: Query, cursor: sqlite3.Cursor) -> None:
        """A handler that catches the error must not commit its transaction without this write."""
        is_needed = query.verb != "read" and query.scope and in_a_write(query.scope)
        if is_needed and self.turn.acquire(blocking=False):
            try:
                query.had_transaction = cursor.connection.in_transaction
                self.recover(query, cursor, failed=True)
            finally:
                self.turn.release()

    def _limit_lock_wait(self, connection: sqlite3.Connection, query: Query) -> int:
        """Returns the timeout to restore, or 0 if it was left alone."""
        try:
            if (own := self.busy_timeout) is None:
                own = self.busy_timeout = read_busy_timeout(connection)
            if (left := query.left() * 1000) >= own or not own:
                return 0
            set_busy_timeout(connection, math.ceil(max(left, 1)))
        except sqlite3.DatabaseError:  # The user's authorizer forbids pragmas.
            return 0
        return own

    def recover(self, query: Query, cursor: sqlite3.Cursor, *, failed: bool) -> None:
        """Call it after a cut, with the turn, when no more interrupts can come."""
        if query.sent_interrupt:
            for each in list(self.unfinished):
                failed |= self.end_rows(each) and each is cursor
        connection = cursor.connection
        if failed and query.verb != "read" and connection.in_transaction:
            sqlite3.Cursor(connection).execute("ROLLBACK")  # A part of its rows may be written.
        if query.had_transaction and not connection.in_transaction:
            sqlite3.Cursor(connection).execute("BEGIN")  # So that the user's ROLLBACK works.
            self.rolled_back = True

    def end_rows(self, cursor: sqlite3.Cursor) -> bool:
        """End its statement, which would keep an interrupt in force. Returns if there was one."""
        self.unfinished.pop(cursor, None)
        with suppress(Exception):
            if not sqlite3.Cursor.fetchmany(cursor, 1):
                return False
        with suppress(sqlite3.Error):
            sqlite3.Cursor.execute(cursor, "")
        if self.lost_rows is None:
            self.lost_rows = WeakSet()
        self.lost_rows.add(cursor)
        return True

    def before(self, verb: Verb, connection: sqlite3.Connection) -> None:
        """As in PostgreSQL, the rest of a transaction that a cut has ended cannot be committed."""
        if self.rolled_back and verb != "read":
            if verb == "rollback" or not connection.in_transaction:
                self.rolled_back = False
            else:
                if verb == "commit":
                    self.rolled_back = False
                    sqlite3.Cursor(connection).execute("ROLLBACK")
                    if getattr(connection, "autocommit", None) is False:
                        sqlite3.Cursor(connection).execute("BEGIN")  # This mode always has one.
                raise Query.error(_ROLLED_BACK)
        if verb == "commit":
            note_commit()
