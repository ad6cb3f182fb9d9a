"""Open the key store that the settings ask for, when it is first needed."""

import asyncio
import os
from pathlib import Path

from onbudget.config.settings import RequestSettings
from onbudget.middleware.idempotency.stores.aliases import AliasedKeyStore, Aliases
from onbudget.middleware.idempotency.stores.async_store import AsyncKeyStore
from onbudget.middleware.idempotency.stores.protocol import KeyStore
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeyStore, report_lost
from onbudget.middleware.storage.folders import app_folder
from onbudget.middleware.storage.naming import Location


def open_keys(
    url: str | None, root: Path, name: str, limit: int = RequestSettings.max_store_size
) -> KeyStore:
    if url is None:
        return SqliteKeyStore(app_folder(root, name), limit=limit)
    from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore

    return RedisKeyStore(url, name, limit=limit)


class LazyKeyStore:
    def __init__(self, url: str | None, limit: int) -> None:
        self._url, self._limit = url, limit
        self.store: AsyncKeyStore | None = None

    def move_to(self, location: Location) -> None:
        self._root, self._name = location.root, location.name
        self._aliases = location.identity and Aliases(self._root, self._name, location.identity)
        self._file = app_folder(self._root, self._name) / FILE
        # If this file is gone by the time of the first key, keys have been lost.
        self._had_file = not (self._url or self._aliases) and os.path.exists(self._file)

    @property
    def app_name(self) -> str:
        """The name under which the keys are kept. It is final once a key has been acquired."""
        return (self._aliases and self._aliases.name) or self._name

    async def add_addresses(self, addresses: set[str]) -> None:
        aliases = self._aliases
        if aliases and not (aliases.addresses and aliases.addresses >= addresses):
            aliases.addresses |= addresses
            await asyncio.to_thread(aliases.record_if_used)

    def open(self) -> AsyncKeyStore:
        if self.store is None:
            if self._had_file and not os.path.exists(self._file):
                report_lost(self._file.parent)
            self.store = AsyncKeyStore(
                AliasedKeyStore(self._aliases, self._root, self._limit)
                if self._aliases
                else open_keys(self._url, self._root, self._name, self._limit)
            )
        return self.store
