"""What one SQLite statement does to a transaction."""

import re
import sqlite3
from functools import lru_cache
from typing import Literal, TypeAlias

from onbudget.deadlines.scope import CALL, STATEMENT, WaitKind

Verb: TypeAlias = Literal[
    "read", "write", "begin", "commit", "rollback", "savepoint_end", "pragma", "other"
]
ENDINGS = frozenset({"commit", "rollback", "savepoint_end"})

_FIRST_WORD = re.compile(r"(?:[\s;]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_WRITES = re.compile(r"\b(?:INSERT|UPDATE|DELETE|REPLACE\s+INTO)\b", re.IGNORECASE)
_TO = re.compile(r"\s+(?:TRANSACTION\s+)?TO\b", re.IGNORECASE)
_VERBS: dict[str, Verb] = {
    **dict.fromkeys(("SELECT", "VALUES", "EXPLAIN"), "read"),
    **dict.fromkeys(("INSERT", "UPDATE", "DELETE", "REPLACE"), "write"),
    **dict.fromkeys(("COMMIT", "END"), "commit"),
    "BEGIN": "begin",
    "ROLLBACK": "rollback",
    "RELEASE": "savepoint_end",
    "PRAGMA": "pragma",
}
_LONGEST_CACHED = 2000
_LEGACY_TRANSACTIONS = -1


def verb_of(sql: object) -> Verb:
    if not isinstance(sql, str):
        return "other"
    return _cached_verb(sql) if len(sql) <= _LONGEST_CACHED else _verb(sql)


def _verb(sql: str) -> Verb:
    first = _FIRST_WORD.match(sql)
    assert first is not None
    word = first[1].upper()
    if word == "WITH":  # sqlite3 opens no transaction for a write that starts with this.
        return "other" if _WRITES.search(sql) else "read"
    if word == "ROLLBACK" and _TO.match(sql, first.end()):
        return "savepoint_end"
    return _VERBS.get(word, "other")


_cached_verb = lru_cache(512)(_verb)


def kind_of(verb: Verb, connection: sqlite3.Connection) -> WaitKind:
    """sqlite3 puts off its BEGIN until the first write, so earlier reads count as inside."""
    if verb == "begin" or connection.in_transaction:
        return STATEMENT
    implicit = connection.isolation_level is not None and commits_implicitly(connection)
    return STATEMENT if implicit and verb in ("read", "write") else CALL


def commits_implicitly(connection: sqlite3.Connection) -> bool:
    """Whether `isolation_level` is in control, and not Python 3.12's `autocommit`."""
    return getattr(connection, "autocommit", _LEGACY_TRANSACTIONS) == _LEGACY_TRANSACTIONS
