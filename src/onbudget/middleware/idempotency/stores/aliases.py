"""Find the embedded store of an app that was given no name.

An app is known by its file, and by its module and address. The first is the same for instances on
other ports, and the second for a release in a new folder. A small database beside the stores says
which store each such alias leads to. When an app's aliases lead to different stores, the one of its
file gets the new keys, and the others are linked to it and read until their keys have expired.

A command may name no app, as a script does. It counts as the app that was served from the same
folder on the same address, or from the same file.
"""

import os
import sqlite3
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from onbudget.middleware.idempotency.stores.protocol import (
    KEY_LIFETIME,
    Claim,
    Record,
    Response,
    StoreError,
    log,
)
from onbudget.middleware.idempotency.stores.sqlite_file import SqliteFile
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeys, report_lost
from onbudget.middleware.storage.folders import app_folder

VERSION = 1
_SCHEMA = (
    # The row with an empty address is the alias by file.
    """CREATE TABLE aliases (folder BLOB NOT NULL, file BLOB NOT NULL, module TEXT NOT NULL,
       attribute TEXT NOT NULL, address TEXT NOT NULL, store TEXT NOT NULL,
       PRIMARY KEY (file, attribute, address))""",
    """CREATE TABLE links (store TEXT NOT NULL, other TEXT NOT NULL, until REAL NOT NULL,
       PRIMARY KEY (store, other))""",
)
_LINK_LIFETIME = KEY_LIFETIME + 3600  # The server that is being replaced may still add keys.
_LINK = """INSERT INTO links VALUES (?,?,?)
    ON CONFLICT (store, other) DO UPDATE SET until = max(until, excluded.until)"""
_LINKED = "SELECT other, until FROM links WHERE store = ? AND until > ?"
_MAIN_APPS = ("app", "application")
"""What a script is taken to serve. Any other attribute may be a second app in its file."""


class _Alias(NamedTuple):
    folder: bytes
    file: bytes
    module: str
    attribute: str
    address: str
    store: str


@dataclass(frozen=True)
class Identity:
    """What is known of an app that has no name."""

    name: str
    """For its store, if it turns out to have none."""
    folder: Path
    file: Path
    module: str
    attribute: str
    """Empty if the command names no app. Then `file` is its script, its settings or its folder."""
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
        place = (os.fsencode(identity.folder), os.fsencode(identity.file))
        self._ours = _Alias(*place, identity.module, identity.attribute, "", "")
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
                    known = self._matching(_read(db))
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
        identity, aliases = self._identity, _read(db)
        matching = self._matching(aliases)
        known = [alias.store for alias in matching]
        own = [alias.store for alias in matching if self._is_own(alias)]
        ours = [self.name] if self.name else []
        found = [*own, *ours, *self._older_stores(), *known]
        name = found[0] if found else identity.name
        if self.name is None and not self._exists(name):
            if found:
                report_lost(app_folder(self._root, name))
            else:
                self._point_out_others(aliases)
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

        taken = [
            (alias.file, alias.attribute, alias.address) for alias in matching if alias.address
        ]
        db.executemany("DELETE FROM aliases WHERE (file, attribute, address) = (?,?,?)", taken)
        rows = [self._ours._replace(address=where, store=name) for where in ("", *self.addresses)]
        db.executemany("REPLACE INTO aliases VALUES (?,?,?,?,?,?)", rows)
        return name

    def _matching(self, aliases: list[_Alias]) -> list[_Alias]:
        """The aliases of this app. That of its own file comes first."""
        ours, own = self._ours, [*filter(self._is_own, aliases)]
        here = [alias for alias in aliases if alias.address in self.addresses]
        same = [
            alias
            for alias in here
            if alias.module == ours.module
            and (alias.attribute == ours.attribute or (not own and self._was_renamed(alias)))
        ]
        likely = [alias for alias in here if self._is_other_command(alias)]
        likely += [] if own else filter(self._is_script_or_its_app, aliases)
        # One command with no app must not join two apps that it served in turn.
        others = {
            alias.store
            for alias in aliases
            if alias.attribute and ours.attribute and alias.folder == ours.folder
            if (alias.file, alias.attribute) != (ours.file, ours.attribute)
        }
        return [*own, *same, *(alias for alias in likely if alias.store not in others)]

    def _is_own(self, alias: _Alias) -> bool:
        ours = self._ours
        return (alias.file, alias.attribute, alias.address) == (ours.file, ours.attribute, "")

    def _was_renamed(self, alias: _Alias) -> bool:
        same_file = alias.file == self._ours.file
        return same_file and bool(alias.attribute) and self._identity.is_gone(alias.attribute)

    def _is_other_command(self, alias: _Alias) -> bool:
        """Two commands that each name an app, or each a file, are taken to serve two apps."""

        def names(each: _Alias) -> str:
            return "app" if each.attribute else "nothing" if each.file == each.folder else "file"

        return alias.folder == self._ours.folder and names(alias) != names(self._ours)

    def _is_script_or_its_app(self, alias: _Alias) -> bool:
        script, app = sorted((alias.attribute, self._ours.attribute))
        same_file = (alias.file, alias.address) == (self._ours.file, "")
        return same_file and not script and app in _MAIN_APPS

    def _older_stores(self) -> list[str]:
        return [name for name in self._identity.older_names if self._exists(name)]

    def _links(self, db: sqlite3.Connection, name: str) -> list[tuple[str, float]]:
        return db.execute(_LINKED, (name, time.time())).fetchall()

    def _exists(self, name: str) -> bool:
        return (app_folder(self._root, name) / FILE).exists()

    def _point_out_others(self, aliases: list[_Alias]) -> None:
        """Warn of the stores that may have this app's keys, though nothing shows that they do."""
        ours = self._ours
        near = {
            app_folder(self._root, alias.store)
            for alias in aliases
            if alias.address in self.addresses
            or (alias.file == ours.file and not (alias.attribute and ours.attribute))
        }
        # Version 0.1 recorded no address, so its store in another folder may be any project's.
        claimed = {alias.store for alias in aliases}
        stem = self._identity.name[:-13].rpartition(".")[2]
        older = self._root.glob(f"*.{stem}-{'[0-9a-f]' * 12}")
        for folder in sorted(near | {folder for folder in older if folder.name not in claimed}):
            files = [file for file in folder.glob(f"{FILE}*") if file.is_file()]
            if any(file.stat().st_mtime > time.time() - KEY_LIFETIME for file in files):
                log.warning(
                    "This app starts with no idempotency keys. If those in %s are from its last "
                    'release, set name = "%s" and restart it.',
                    folder,
                    folder.name,
                )


def _read(db: sqlite3.Connection) -> list[_Alias]:
    return [_Alias(*row) for row in db.execute("SELECT * FROM aliases ORDER BY address")]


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
