"""Keep the SQLite store within its size by dropping responses.

SQLite itself maintains the index and the total below. So they are no change of format: they stay
right whichever version of onbudget writes the records.
"""

import sqlite3

from msgspec.msgpack import decode

from onbudget.stores import bodies
from onbudget.stores.protocol import Response

_START_DROPPING = 0.9
"""The part of the limit from which old responses go, so that there is room for new ones."""

_DROPPABLE = f"length(response) > {bodies.SMALL}"
# `bodies.is_large_error`. In MessagePack the status starts at the ninth byte, and cd0190 is 400.
_LARGE_ERROR = f"(length({{0}}) > {bodies.LARGE} AND substr({{0}}, 9, 3) >= x'cd0190')"
_ERROR_BYTES = f"CASE WHEN {_LARGE_ERROR} THEN length({{0}}) ELSE 0 END"
_RANK = f"(NOT {_LARGE_ERROR.format('response')})"
_OLD, _NEW = _ERROR_BYTES.format("old.response"), _ERROR_BYTES.format("new.response")
_SCHEMA = (
    f"CREATE INDEX droppable ON records ({_RANK}, expires) WHERE {_DROPPABLE}",
    f"""CREATE TABLE large_errors AS SELECT total(length(response)) AS size FROM records
        WHERE {_DROPPABLE} AND {_RANK} = 0""",
    f"""CREATE TRIGGER count_changed AFTER UPDATE OF response ON records WHEN {_NEW} != {_OLD}
        BEGIN UPDATE large_errors SET size = size + {_NEW} - {_OLD}; END""",
    f"""CREATE TRIGGER count_deleted AFTER DELETE ON records WHEN {_OLD} > 0
        BEGIN UPDATE large_errors SET size = size - {_OLD}; END""",
)
_NEXT = f"""SELECT rowid, {_RANK}, response FROM records INDEXED BY droppable WHERE {_DROPPABLE}
    ORDER BY {_RANK}, expires LIMIT 1"""
# The row moves to the end of the table. Where it is, it would keep its page from being freed.
_DROP = (
    "UPDATE records SET response = ?, rowid = (SELECT max(rowid) + 1 FROM records) WHERE rowid = ?"
)


def prepare(db: sqlite3.Connection) -> None:
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'droppable'").fetchall():
        for statement in _SCHEMA:
            db.execute(statement)


def used(db: sqlite3.Connection) -> int:
    """The bytes in use. The file may be larger, but it grows only when it has no free page."""
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchall()[0][0]
        for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


def make_room(db: sqlite3.Connection, limit: int, size: int = 0, error: bool = False) -> int:
    """Drop up to a batch of responses before `size` bytes are added. Return how many went."""
    for count in range(bodies.BATCH):
        full = used(db) + size > limit * _START_DROPPING
        if not full and not (error and not _errors_fit(db, limit, size)):
            return count
        found = db.execute(_NEXT).fetchall()
        if not found or found[0][1]:
            # A REPLACE runs no trigger for the row that it removes, so the total can be too high.
            db.execute("UPDATE large_errors SET size = 0 WHERE size != 0")
            if not found or error or not full:  # A large error pushes out only its own kind.
                return count
        [(row, _, response)] = found
        db.execute(_DROP, (bodies.dropped(decode(response, type=Response).status), row))
    return bodies.BATCH


def fit(db: sqlite3.Connection, limit: int, status: int, response: bytes) -> bytes:
    """Make room for an encoded response. Return it, or its replacement if it does not fit."""
    if (size := len(response)) <= bodies.SMALL:
        return response
    error = bodies.is_large_error(status, size)
    if size <= limit * (bodies.ERROR_SHARE if error else _START_DROPPING):
        make_room(db, limit, size, error)
        if used(db) + size <= limit and (not error or _errors_fit(db, limit, size)):
            return response
    return bodies.dropped(status)


def _errors_fit(db: sqlite3.Connection, limit: int, size: int) -> bool:
    [(errors,)] = db.execute("SELECT size FROM large_errors").fetchall()
    return bool(errors + size <= limit * bodies.ERROR_SHARE)
