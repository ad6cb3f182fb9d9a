"""The store that the settings ask for. Nothing is opened before it is needed."""

import asyncio
import os
import threading
from pathlib import Path

from onbudget.config.settings import RequestSettings
from onbudget.deadlines.timers import Clock, clock
from onbudget.errors import ConfigError
from onbudget.middleware.idempotency.stores.aliases import AliasedKeys, Aliases, Identity
from onbudget.middleware.idempotency.stores.keeper import Keeper
from onbudget.middleware.idempotency.stores.protocol import Keys, Limits
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeys, report_lost
from onbudget.middleware.ratelimit.shared_buckets import SharedBuckets, shared_buckets
from onbudget.middleware.storage.folders import app_folder, store_root


def redis_url(settings: RequestSettings) -> str | None:
    """The URL of the Redis store, or `None` for the embedded one."""
    if settings.store in (None, "embedded"):
        return None
    if not settings.store.startswith(("redis://", "rediss://")):
        # The value is not repeated, since it may hold a password.
        raise ConfigError('store must be "embedded", or a URL such as "redis://127.0.0.1:6379".')
    if settings.name is None:
        raise ConfigError(
            'A Redis store needs a name, such as name = "orders". Apps of one name share their '
            "limits and keys."
        )
    try:
        from onbudget.middleware.storage.redis_link import check_url
    except ModuleNotFoundError:
        raise ConfigError("A Redis store needs: pip install 'onbudget[redis]'") from None
    check_url(settings.store)
    return settings.store


def open_keys(
    url: str | None, root: Path, name: str, limit: int = RequestSettings.max_store_size
) -> Keys:
    if url is None:
        return SqliteKeys(app_folder(root, name), limit=limit)
    from onbudget.middleware.idempotency.stores.redis_keys import RedisKeys

    return RedisKeys(url, name, limit=limit)


class Store:
    """One app's limits and keys. After `close`, the next use opens them again.

    With no name in the settings, `identify` or `rename` must come before the first use.
    """

    def __init__(self, settings: RequestSettings) -> None:
        self._url = redis_url(settings)
        self._max_size = settings.max_store_size
        self.embedded = self._url is None
        self.root = store_root(settings)
        self.limits: Limits | None = None
        self._name = settings.name
        self._mount_point = ""
        self._aliases: Aliases | None = None
        self._keeper: Keeper | None = None
        self._table: SharedBuckets | None = None
        self._existed = False
        """The named store was there when the app started."""
        self._lifespans = 0
        self._opening = threading.Lock()

    @property
    def name(self) -> str | None:
        """The name under which the keys are kept. It is final once a key has been claimed."""
        return (self._aliases and self._aliases.name) or self._name

    def rename(self, name: str) -> None:
        self._name = name

    def identify(self, identity: Identity, mount_point: str) -> None:
        """The keys follow the app's aliases. The limits need none: a restart resets them anyway."""
        self._name, self._mount_point = identity.name, mount_point
        self._aliases = Aliases(self.root, identity)

    async def serve_on(self, addresses: set[str]) -> None:
        if (aliases := self._aliases) is None:
            self._existed |= self._keeper is None and self._exists()
        elif not (aliases.addresses and aliases.addresses >= addresses):
            aliases.addresses |= addresses
            await asyncio.to_thread(aliases.adopt)

    async def open_limits(self) -> Limits:
        return await asyncio.to_thread(self._open_limits, clock())

    def keeper(self) -> Keeper:
        if self._keeper is None:
            assert self._name is not None
            if self._existed and not self._exists():
                report_lost(app_folder(self.root, self._name))
            self._keeper = Keeper(
                AliasedKeys(self._aliases, self.root, self._max_size)
                if self._aliases
                else open_keys(self._url, self.root, self._name, self._max_size)
            )
        return self._keeper

    async def end_lifespan(self) -> None:
        """Store the last outcomes. The process may end next, but it may also go on.

        Mangum, for one, runs a whole lifespan around each request. So the limits are remembered,
        and from the second lifespan on everything stays open until the process ends.
        """
        self._lifespans += 1
        if self._lifespans == 1:
            await self._let_go()
        elif self._keeper is not None:
            await self._keeper.flush()

    async def close(self) -> None:
        await self._let_go()
        self._table = None

    def _exists(self) -> bool:
        return self.embedded and os.path.exists(app_folder(self.root, str(self._name)) / FILE)

    async def _let_go(self) -> None:
        parts, self.limits, self._keeper = (self._keeper, self.limits), None, None
        for part in parts:
            if part is not None:
                await asyncio.to_thread(part.close)

    def _open_limits(self, clock: Clock) -> Limits:
        assert self._name is not None
        with self._opening:
            if self.limits is not None:
                return self.limits
            folder = app_folder(self.root, self._name + self._mount_point)
            self._table = shared_buckets(folder, clock, self._table)
            if self._url is None:
                self.limits = self._table
            else:
                from onbudget.middleware.ratelimit.redis_limits import RedisLimits

                self.limits = RedisLimits(self._url, self._name, self._table)
            return self.limits
