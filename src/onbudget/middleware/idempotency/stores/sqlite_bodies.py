"""Keep the SQLite store within its size by dropping responses.

The index and the queue below do not change the format, so version 0.1 can still use the records.
Large errors that it stores are not in the queue, and are dropped like any other response.
"""

import sqlite3

from msgspec.msgpack import decode, encode

from onbudget.middleware.idempotency.stores import bodies
from onbudget.middleware.idempotency.stores.protocol import Claim, Response

_START_DROPPING = 0.9
"""From this part of the limit on, old responses are dropped to leave room for new ones."""

_DROPPABLE = f"length(response) > {bodies.SMALL}"
SCHEMA = (
    f"CREATE INDEX IF NOT EXISTS droppable_by_age ON records (expires) WHERE {_DROPPABLE}",
    # `start` is a running total of the sizes, so the first and last rows give the queue's size.
    """CREATE TABLE IF NOT EXISTS error_queue (start INTEGER PRIMARY KEY, size INTEGER NOT NULL,
       id TEXT NOT NULL, token TEXT NOT NULL)""",
)
_QUEUE_START = "coalesce((SELECT min(start) FROM error_queue), 0)"
_QUEUE_END = "coalesce((SELECT start + size FROM error_queue ORDER BY start DESC LIMIT 1), 0)"
_FIRST_ERROR = "SELECT start, id, token FROM error_queue ORDER BY start LIMIT 1"
_OF_CLAIM = f"SELECT rowid, response FROM records WHERE id = ? AND token = ? AND {_DROPPABLE}"
_OLDEST = f"""SELECT rowid, response FROM records INDEXED BY droppable_by_age WHERE {_DROPPABLE}
    ORDER BY expires LIMIT 1"""
# The row moves to the end of the table. Otherwise it would prevent its page from being freed.
_DROP = """UPDATE records SET response = ?, rowid = (SELECT max(rowid) + 1 FROM records)
    WHERE rowid = ?"""


def room_for_key(db: sqlite3.Connection, limit: int) -> bool:
    """Drop responses if the store is nearly full. No key is refused while some can be dropped."""
    return _shrink(db, limit * _START_DROPPING, bodies.BATCH) > 0 or _used(db) < limit


def fit(db: sqlite3.Connection, limit: int, claim: Claim, response: Response) -> bytes:
    """Make room for a response. Return it encoded, or its replacement if it does not fit."""
    if (size := len(encoded := encode(response))) <= bodies.SMALL:
        return encoded
    # This is enough even if the dropped responses are the smallest, and free few pages.
    most = bodies.BATCH + 4 * size // bodies.SMALL
    db.execute("SAVEPOINT fit")
    before = _used(db)
    if bodies.is_large_error(response.status, size):
        fits = _queue_error(db, limit * bodies.ERROR_SHARE, claim, size, most)
    else:
        _shrink(db, limit * _START_DROPPING - size, most)
        fits = True
    # A store whose limit was lowered accepts the response if the store does not grow.
    if fits and _used(db) + size <= max(limit, before):
        return encoded
    db.execute("ROLLBACK TO fit")  # Otherwise the others would be dropped for nothing.
    return bodies.dropped(response.status)


def _queue_error(db: sqlite3.Connection, share: float, claim: Claim, size: int, most: int) -> bool:
    """A large error replaces only other large errors."""
    for _ in range(most):
        [(start, end)] = db.execute(f"SELECT {_QUEUE_START}, {_QUEUE_END}").fetchall()
        if end - start + size <= share or not _drop_error(db):
            break
    db.execute("INSERT INTO error_queue VALUES (?,?,?,?)", (end, size, claim.id, claim.token))
    return size <= share


def _shrink(db: sqlite3.Connection, size: float, most: int) -> int:
    """Drop up to `most` responses while the store is over `size`. Return their number."""
    for count in range(most):
        if _used(db) <= size or not (_drop_error(db) or _drop(db, _OLDEST)):
            return count
    return most


def _drop_error(db: sqlite3.Connection) -> bool:
    for start, id, token in db.execute(_FIRST_ERROR).fetchall():
        db.execute("DELETE FROM error_queue WHERE start = ?", (start,))
        _drop(db, _OF_CLAIM, id, token)  # Its record may have expired.
        return True
    return False


def _drop(db: sqlite3.Connection, query: str, *arguments: str) -> bool:
    for row, response in db.execute(query, arguments).fetchall():
        db.execute(_DROP, (bodies.dropped(decode(response, type=Response).status), row))
        return True
    return False


def _used(db: sqlite3.Connection) -> int:
    """The bytes in use. The file may be larger, but it grows only when it has no free page."""
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchall()[0][0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)
