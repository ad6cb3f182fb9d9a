"""Idempotency records in SQLite, for the workers of one machine.

Each process holds a lock on a file of its own, which the system drops when the process ends. So
a claim's holder is known to be alive or dead at once, however slow it is, and there is no lease.
"""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
from msgspec.msgpack import decode, encode

from onbudget.stores.folders import make_private
from onbudget.stores.protocol import KEY_LIFETIME, Claim, Record, Response, StoreError

FILE = "keys.sqlite"
VERSION = 1
_BUSY_TIMEOUT = 2.0
_PASSING = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
_SCHEMA = (
    # With no response, a record is running while its holder lives, and unknown after.
    """CREATE TABLE records (id TEXT NOT NULL UNIQUE, token TEXT NOT NULL, holder TEXT,
       fingerprint BLOB NOT NULL, expires REAL NOT NULL, claim BLOB NOT NULL, response BLOB)""",
    "CREATE INDEX by_expiry ON records (expires)",
    "CREATE INDEX unanswered ON records (expires) WHERE response IS NULL",
    f"PRAGMA user_version = {VERSION}",
)
# More go than come, so expired records cannot pile up, and no request pays for a great sweep.
_PURGE = "DELETE FROM records WHERE rowid IN (SELECT rowid FROM records WHERE expires < ? LIMIT 16)"
_HOLDER = "SELECT holder FROM records WHERE id = ?"  # None if it said "unknown" itself.
_OURS = "id = ? AND token = ? AND response IS NULL"


class SqliteKeys:
    threads = 8  # They take turns at the database, but wait for the disk together.

    def __init__(self, folder: Path, lifetime: float = KEY_LIFETIME) -> None:
        self._folder, self._lifetime = folder.absolute(), lifetime
        self._turn = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._holder = f"holder-{secrets.token_hex(8)}"
        self._presence: sqlite3.Connection | None = None

    def claim(self, claim: Claim) -> Record | None:
        with self._connected() as db:
            # Repeats, which may ask many times, do not take the lock that writers need.
            if (record := self._read(db, claim)) and record.state != "unknown":
                return record
            with db:
                db.execute("BEGIN IMMEDIATE")
                if (record := self._read(db, claim)) and not (
                    claim.rerun
                    and record == Record("unknown", claim.fingerprint)
                    and db.execute(_HOLDER, (claim.id,)).fetchone()[0] is not None
                ):
                    return record
                self._be_present()
                now = time.time()
                db.execute(_PURGE, (now,))
                row = (claim.id, claim.token, self._holder, claim.fingerprint, now + self._lifetime)
                db.execute("REPLACE INTO records VALUES (?,?,?,?,?,?,NULL)", (*row, encode(claim)))
        self._flush()
        return None

    def _flush(self) -> None:
        """A claim is on the disk before its write starts, so it outlasts a loss of power.

        SQLite would wait for that under its write lock, which makes one flush for each claim,
        with every other worker queued behind it. To lose an outcome is only to say "unknown".
        """
        try:
            # SQLite holds no lock on this file, so closing it here takes none away.
            with open(self._folder / f"{FILE}-wal", "r+b", buffering=0) as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise StoreError(f"{self._folder / FILE}: {error}") from error

    def renew(self, claim: Claim) -> None:
        """The holder's lock speaks for it."""

    def finish(self, claim: Claim, response: Response | None) -> None:
        ours = _OURS if response else "id = ? AND token = ?"
        with self._connected() as db:
            db.execute(
                f"UPDATE records SET holder = NULL, response = ?, expires = ? WHERE {ours}",
                (
                    response and encode(response),
                    time.time() + self._lifetime,
                    claim.id,
                    claim.token,
                ),
            )

    def release(self, claim: Claim) -> None:
        with self._connected() as db:
            db.execute(f"DELETE FROM records WHERE {_OURS}", (claim.id, claim.token))

    def unknown(self) -> list[Claim]:
        with self._connected() as db:
            query = "SELECT holder, claim FROM records WHERE response IS NULL AND expires >= ?"
            rows = db.execute(query, (time.time(),)).fetchall()
            return [decode(claim, type=Claim) for holder, claim in rows if not self._lives(holder)]

    def close(self) -> None:
        with self._turn:
            if self._presence is not None:
                self._presence.close()
                (self._folder / self._holder).unlink(missing_ok=True)
            if self._db is not None:
                self._db.close()
            self._db = self._presence = None

    def _read(self, db: sqlite3.Connection, claim: Claim) -> Record | None:
        query = "SELECT holder, fingerprint, response FROM records WHERE id = ? AND expires >= ?"
        for holder, fingerprint, response in db.execute(query, (claim.id, time.time())).fetchall():
            if response is not None:
                return Record("done", fingerprint, decode(response, type=Response))
            return Record("running" if self._lives(holder) else "unknown", fingerprint)
        return None

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        with self._turn:
            try:
                self._db = self._db or self._open()
                yield self._db
            except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
                passing = getattr(error, "sqlite_errorcode", 0) & 0xFF in _PASSING
                if self._db is not None and not passing:  # The file may be mended or replaced.
                    self._db.close()
                    self._db = None
                raise StoreError(f"{self._folder / FILE}: {error}") from error

    def _open(self) -> sqlite3.Connection:
        make_private(self._folder)
        if all((self._folder / file).exists() for file in (FILE, f"{FILE}-wal")):
            # To close a connection that may write is to merge the log into the file.
            with closing(_connect(self._folder / FILE, "ro")) as look:
                _is_new(look)
        db = _connect(self._folder / FILE)
        try:
            if _is_new(db):
                (self._folder / FILE).chmod(0o600)  # SQLite gives its other files the same mode.
                _use_wal(db)
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    for statement in _SCHEMA if _is_new(db) else ():
                        db.execute(statement)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA journal_size_limit = 16777216")
        except BaseException:
            db.close()
            raise
        return db

    def _be_present(self) -> None:
        """Under the write lock, so that nobody takes a file that is not yet locked for dead."""
        if self._presence is None:
            for file in self._folder.glob("holder-*"):
                if not self._lives(file.name):
                    file.unlink(missing_ok=True)
            (self._folder / self._holder).touch(0o600)
            # SQLite's own lock works on every system, and a forked child does not inherit it.
            presence = _connect(self._folder / self._holder)
            presence.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            self._presence = presence

    def _lives(self, holder: str | None) -> bool:
        if holder is None or not os.path.exists(file := self._folder / holder):
            return False
        try:
            with closing(_connect(file, "ro", timeout=0)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                return True
            if file.exists():
                raise
        return False


def _connect(file: Path, mode: str = "rwc", timeout: float = _BUSY_TIMEOUT) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?mode={mode}"
    return sqlite3.connect(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
    )


def _is_new(db: sqlite3.Connection) -> bool:
    """Only reads, so that a file which is not ours to use stays as it was."""
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    [(version, tables)] = db.execute(query).fetchall()
    if version > VERSION:
        raise sqlite3.DatabaseError(
            f"its format is version {version}, and this onbudget reads {VERSION}. Upgrade onbudget"
        )
    if version != VERSION and tables:
        raise sqlite3.DatabaseError("it is not a store of onbudget's")
    return not tables


def _use_wal(db: sqlite3.Connection) -> None:
    # Workers that start together collide here, and for this one statement SQLite does not wait.
    give_up = time.monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                raise
            time.sleep(0.002)
