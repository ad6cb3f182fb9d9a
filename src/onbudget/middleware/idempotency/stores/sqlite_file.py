"""A connection that follows a path when its SQLite file is removed or replaced.

Such a file still works for the processes that have it open, but for no others. So each use first
checks that the path still leads to the open file. Otherwise workers would use different files.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import msgspec

from onbudget.middleware.storage.errors import StoreError
from onbudget.middleware.storage.folders import make_private

if os.name == "posix":
    from fcntl import LOCK_EX, LOCK_NB, LOCK_UN, flock

_BUSY_TIMEOUT = 2.0
_TEMPORARY_ERRORS = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)

CopyRows = Callable[[sqlite3.Connection, sqlite3.Connection], None]


class SqliteFile:
    """`copy_rows(old, new)` may copy rows from a removed file to the one that replaces it."""

    def __init__(
        self, path: Path, version: int, schema: Sequence[str], copy_rows: CopyRows | None = None
    ) -> None:
        self.path, self._version, self._schema, self._copy_rows = path, version, schema, copy_rows
        self.lost = False
        """Set when the file turns out to have been removed or replaced. Its user resets it."""
        self._files = [f"{path}{suffix}" for suffix in ("", "-wal", "-shm")]
        self._inodes: list[tuple[int, int] | None] = []
        self.lock = threading.RLock()
        """Held by the thread that uses the connection."""
        self._db: sqlite3.Connection | None = None

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        with self.lock:
            try:
                if self._db is None or self._inodes != [*map(inode, self._files)]:
                    self._reopen()
                assert self._db is not None
                changes = self._db.total_changes
                yield self._db
                if self._db.total_changes != changes and inode(self.path) != self._inodes[0]:
                    raise StoreError(f"{self.path}: it was removed or replaced during a write")
            except (sqlite3.Error, OSError, msgspec.DecodeError) as error:
                temporary = getattr(error, "sqlite_errorcode", 0) & 0xFF in _TEMPORARY_ERRORS
                if not temporary and not isinstance(error, OSError):  # It may be repaired in place.
                    self._disconnect()
                raise StoreError(f"{self.path}: {error}") from error

    def flush(self) -> None:
        """Wait until what was written is on the disk."""
        try:
            # SQLite holds no lock on this file, so closing it here takes none away.
            with open(self._files[1], "r+b", buffering=0) as log:
                os.fsync(log.fileno())
        except OSError as error:
            raise StoreError(f"{self.path}: {error}") from error

    def close(self) -> None:
        with self.lock:
            self._disconnect()
            self._inodes = []

    def _disconnect(self) -> None:
        if self._db is not None:
            self._db.close()
            self._db = None

    def _reopen(self) -> None:
        make_private(self.path.parent)
        with _locked(self.path.parent):
            now = inode(self.path)
            if self._inodes and now != self._inodes[0]:
                self.lost = True
            elif self._db is not None:
                self._rewrite(self._db)
            # The log and its index must never be applied to a different file.
            for n, file in enumerate(self._files[1:], 1):
                if now is None or (self._db is not None and inode(file) == self._inodes[n]):
                    Path(file).unlink(missing_ok=True)
            old, self._db = self._db, None
            try:
                self._db = self._open(old)
            finally:
                if old is not None:
                    old.close()  # SQLite sees that the file has moved, and leaves the path alone.
            self._inodes = [*map(inode, self._files)]

    def _rewrite(self, db: sqlite3.Connection) -> None:
        """Only the log or its index has gone. Nothing is lost, since we still have them open."""
        copy = self.path.with_suffix(".new")
        copy.unlink(missing_ok=True)
        copy.touch(0o600)
        try:
            with closing(connect(copy)) as target:
                db.backup(target)
            for file in self._files[1:]:
                Path(file).unlink(missing_ok=True)
            copy.replace(self.path)
        finally:
            copy.unlink(missing_ok=True)

    def _open(self, old: sqlite3.Connection | None) -> sqlite3.Connection:
        if self.path.exists() and not all(map(os.path.exists, self._files)):
            self._check_unused()
        if all(map(os.path.exists, self._files[:2])):
            # Read-only, because closing a writable connection merges the log into the file.
            with closing(connect(self.path, "ro")) as reader:
                self._check_format(reader)
        db = connect(self.path)
        try:
            if is_empty := self._check_format(db):
                self.path.chmod(0o600)  # SQLite gives its other files the same mode.
            # SQLite's own busy timeout does not apply to this statement.
            _when_free(lambda: db.execute("PRAGMA journal_mode = WAL"))
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA journal_size_limit = 16777216")
            if is_empty:
                self._create(db, old)
            self._check_format(db)  # The log exists only after a read.
        except BaseException:
            db.close()
            raise
        return db

    def _check_unused(self) -> None:
        """Two logs for one file would corrupt it. A worker that has the old one will repair it."""
        with closing(connect(self.path, timeout=0.1)) as probe:
            try:
                probe.executescript("PRAGMA locking_mode = EXCLUSIVE; PRAGMA schema_version")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                if not all(map(os.path.exists, self._files)):
                    raise OSError("its -wal or -shm file was removed while in use") from error

    def _create(self, db: sqlite3.Connection, old: sqlite3.Connection | None) -> None:
        with db:
            db.execute("BEGIN IMMEDIATE")
            if self._check_format(db):
                for statement in (*self._schema, f"PRAGMA user_version = {self._version}"):
                    db.execute(statement)
                if old is not None and self._copy_rows is not None:
                    with suppress(sqlite3.DatabaseError):  # It may have been removed as damaged.
                        self._copy_rows(old, db)

    def _check_format(self, db: sqlite3.Connection) -> bool:
        """Return whether the file is empty. It only reads, so a wrong file stays unchanged."""
        query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
        [(version, tables)] = db.execute(query).fetchall()
        if version > self._version:
            raise sqlite3.DatabaseError(
                f"its format is version {version}, and this onbudget reads {self._version}. "
                "Upgrade onbudget"
            )
        if version != self._version and tables:
            raise sqlite3.DatabaseError("it is not an onbudget store")
        return not tables


def connect(file: Path, mode: str = "rwc", timeout: float = _BUSY_TIMEOUT) -> sqlite3.Connection:
    uri = f"{file.as_uri()}?mode={mode}"
    # `instrument()` wraps `sqlite3.connect`, and no request's deadline may cut the store's work.
    return sqlite3.Connection(
        uri, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
    )


def inode(file: str | Path) -> tuple[int, int] | None:
    try:
        status = os.stat(file)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_dev, status.st_ino


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """One worker at a time opens the file, so that none removes what another has just made."""
    if os.name != "posix":  # There an open file cannot be removed.
        yield
        return
    with ExitStack() as stack:
        stack.callback(os.close, fd := os.open(folder, os.O_RDONLY))
        _when_free(lambda: flock(fd, LOCK_EX | LOCK_NB))
        stack.callback(flock, fd, LOCK_UN)  # Closing is not enough if a child was forked meanwhile.
        yield


def _when_free(attempt: Callable[[], object]) -> None:
    deadline = time.monotonic() + _BUSY_TIMEOUT
    while True:
        try:
            attempt()
            return
        except (BlockingIOError, sqlite3.OperationalError) as error:
            busy = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_BUSY) == sqlite3.SQLITE_BUSY
            if not busy or time.monotonic() > deadline:
                raise
            time.sleep(0.002)
