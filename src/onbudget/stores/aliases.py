"""Find the embedded store of an app that was given no name.

An app is known by its file, and by its module and address. The first is the same for instances on
other ports, and the second for a release in a new folder. A small database beside the stores says
which store each such alias leads to. When an app's aliases lead to different stores, the one of its
file gets the new keys, and the others are linked to it and read until their keys have expired.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from onbudget.stores.folders import app_folder
from onbudget.stores.protocol import KEY_LIFETIME, Claim, Record, Response, StoreError, log
from onbudget.stores.sqlite_file import SqliteFile
from onbudget.stores.sqlite_keys import FILE, SqliteKeys, report_lost

VERSION = 1
_SCHEMA = (
    # The row with an empty address is the alias by file.
    """CREATE TABLE aliases (file BLOB NOT NULL, module TEXT NOT NULL, attribute TEXT NOT NULL,
       address TEXT NOT NULL, store TEXT NOT NULL, PRIMARY KEY (file, attribute, address))""",
    """CREATE TABLE links (store TEXT NOT NULL, other TEXT NOT NULL, until REAL NOT NULL,
       PRIMARY KEY (store, other))""",
)
_LINK_LIFETIME = KEY_LIFETIME + 3600  # The server that is being replaced may still add keys.
_LINK = """INSERT INTO links VALUES (?,?,?)
    ON CONFLICT (store, other) DO UPDATE SET until = max(until, excluded.until)"""
_LINKED = "SELECT other, until FROM links WHERE store = ? AND until > ?"


@dataclass(frozen=True)
class Identity:
    """What is known of an app that has no name."""

    name: str
    """For its store, if it turns out to have none."""
    file: Path
    module: str
    attribute: str
    is_gone: Callable[[str], bool]
    """Whether another attribute, which was served from this file before, no longer exists."""
    older_names: Sequence[str]
    """What version 0.1 may have called its store. The likeliest comes first."""


class Aliases:
    """Its methods block, and may raise `StoreError`."""

    def __init__(self, root: Path, identity: Identity) -> None:
        self._root, self._identity = root, identity
        # A root may be shared by several users. No app's folder begins with a dot.
        owner = f"-{os.geteuid()}" if os.name == "posix" else ""
        self._file = SqliteFile(root / f".aliases{owner}" / "aliases.sqlite", VERSION, _SCHEMA)
        self._place = (os.fsencode(identity.file), identity.attribute)
        self._recorded: tuple[sqlite3.Connection, frozenset[str]] | None = None
        self.addresses: frozenset[str] = frozenset()
        self.name: str | None = None
        """The store's. Once it is found, it changes only if the aliases are removed."""

    def adopt(self) -> None:
        """If the app already has a store, record its aliases. Otherwise write nothing.

        Without this, another instance of a new release would not find the store before a key came.
        """
        with self._file.turn, suppress(StoreError, OSError):  # The first key reports any error.
            if self._older_stores():
                self.stores()
            elif self._file.path.exists():
                with self._file.connected() as db:
                    known = self._known_stores(db)
                if known:
                    self.stores()
        self.close()

    def stores(self) -> list[str]:
        """The store for new keys, which now exists, and then those that are linked to it."""
        with self._file.connected() as db:
            if self._recorded != (now := (db, self.addresses)):
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    name = self._record(db)
                self._file.flush()
                self.name, self._recorded = name, now
            assert self.name is not None
            linked = (other for other, _ in self._links(db, self.name))
            return [self.name, *filter(self._exists, linked)]

    def close(self) -> None:
        self._file.close()

    def _record(self, db: sqlite3.Connection) -> str:
        identity, known = self._identity, self._known_stores(db)
        ours = [self.name] if self.name else []
        found = [*self._own_store(db), *ours, *self._older_stores(), *known]
        name = found[0] if found else identity.name
        if self.name is None and not self._exists(name):
            if found:
                report_lost(app_folder(self._root, name))
            else:
                self._point_out_unclaimed(db)
            with closing(SqliteKeys(app_folder(self._root, name))) as keys:
                keys.create()

        until = time.time() + _LINK_LIFETIME
        for other in {*ours, *known} - {name}:
            log.warning("New keys go to the store %s. Repeats are also found in %s.", name, other)
            links = [(other, until), *self._links(db, other)]
            db.executemany(_LINK, [(name, *link) for link in links if link[0] != name])
        # Also those that do not exist, since a worker of that version may still make one. They
        # come up at every start, so only the first time counts.
        older = [(name, other, until) for other in set(identity.older_names) - {name}]
        db.executemany("INSERT OR IGNORE INTO links VALUES (?,?,?)", older)

        for address in self.addresses:
            query = "DELETE FROM aliases WHERE module = ? AND attribute = ? AND address = ?"
            db.execute(query, (identity.module, identity.attribute, address))
        file, attribute = self._place
        rows = [(file, identity.module, attribute, where, name) for where in ("", *self.addresses)]
        db.executemany("REPLACE INTO aliases VALUES (?,?,?,?,?)", rows)
        return name

    def _own_store(self, db: sqlite3.Connection) -> list[str]:
        query = "SELECT store FROM aliases WHERE file = ? AND attribute = ? AND address = ''"
        return [store for (store,) in db.execute(query, self._place).fetchall()]

    def _known_stores(self, db: sqlite3.Connection) -> list[str]:
        """The store of the app's file, and then those that were served on its addresses."""
        identity, own = self._identity, self._own_store(db)
        query = "SELECT file, attribute, store FROM aliases WHERE module = ? AND address = ?"
        return own + [
            store
            for address in sorted(self.addresses)
            for file, attribute, store in db.execute(query, (identity.module, address)).fetchall()
            if attribute == identity.attribute
            or (not own and file == self._place[0] and identity.is_gone(attribute))
        ]

    def _older_stores(self) -> list[str]:
        return [name for name in self._identity.older_names if self._exists(name)]

    def _links(self, db: sqlite3.Connection, name: str) -> list[tuple[str, float]]:
        return db.execute(_LINKED, (name, time.time())).fetchall()

    def _exists(self, name: str) -> bool:
        return (app_folder(self._root, name) / FILE).exists()

    def _point_out_unclaimed(self, db: sqlite3.Connection) -> None:
        """Version 0.1 recorded no address, so its store in another folder may be any project's."""
        claimed = {store for (store,) in db.execute("SELECT store FROM aliases").fetchall()}
        stem = self._identity.name[:-13].rpartition(".")[2]
        for folder in self._root.glob(f"*.{stem}-{'[0-9a-f]' * 12}"):
            files = [file for file in folder.glob(f"{FILE}*") if file.is_file()]
            if folder.name not in claimed and any(
                file.stat().st_mtime > time.time() - KEY_LIFETIME for file in files
            ):
                log.warning(
                    "This app starts with no idempotency keys. If those in %s are from its last "
                    'release, set name = "%s" and restart it.',
                    folder,
                    folder.name,
                )


class AliasedKeys:
    """The keys of the store that the aliases lead to, and of those that are linked to it."""

    threads = SqliteKeys.threads

    def __init__(self, aliases: Aliases, root: Path, limit: int) -> None:
        self._aliases, self._root, self._limit = aliases, root, limit
        self._open: dict[str, SqliteKeys] = {}
        # Nearly always one. An ending changes only the record with its token, so all can get it.
        self._claimed_in: set[SqliteKeys] = set()

    def claim(self, claim: Claim) -> Record | None:
        own, *linked = map(self._keys, self._aliases.stores())
        if linked and own.find(claim) is None:
            for keys in linked:
                if record := keys.find(claim):
                    return record
        self._claimed_in.add(own)
        return own.claim(claim)

    def renew(self, claim: Claim) -> None:
        for keys in self._claimed_in.copy():
            keys.renew(claim)

    def mark_answered(self, claim: Claim) -> None:
        for keys in self._claimed_in.copy():
            keys.mark_answered(claim)

    def finish(self, claim: Claim, response: Response | None) -> None:
        for keys in self._claimed_in.copy():
            keys.finish(claim, response)

    def release(self, claim: Claim) -> None:
        for keys in self._claimed_in.copy():
            keys.release(claim)

    def unknown(self) -> list[Claim]:
        return [claim for name in self._aliases.stores() for claim in self._keys(name).unknown()]

    def close(self) -> None:
        self._aliases.close()
        for keys in self._open.values():
            keys.close()

    def _keys(self, name: str) -> SqliteKeys:
        return self._open.get(name) or self._open.setdefault(
            name, SqliteKeys(app_folder(self._root, name), limit=self._limit)
        )
