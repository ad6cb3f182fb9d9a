"""The store that the settings ask for. Nothing is opened before it is needed."""

import asyncio
import os
import threading
from pathlib import Path

from onbudget.core.alarms import Clock, clock
from onbudget.core.errors import ConfigError
from onbudget.core.settings import RequestSettings, under_kubernetes
from onbudget.stores.folders import app_folder, default_root
from onbudget.stores.keeper import Keeper
from onbudget.stores.protocol import Keys, Limits
from onbudget.stores.shared_buckets import shared_buckets
from onbudget.stores.sqlite_keys import SqliteKeys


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
        from onbudget.stores.redis_link import check_url
    except ModuleNotFoundError:
        raise ConfigError("A Redis store needs: pip install 'onbudget[redis]'") from None
    check_url(settings.store)
    return settings.store


def store_root(settings: RequestSettings) -> Path:
    if not settings.store_dir:
        return default_root()
    return Path(os.path.realpath(os.path.expanduser(settings.store_dir)))


def open_keys(url: str | None, root: Path, name: str) -> Keys:
    if url is None:
        return SqliteKeys(app_folder(root, name))
    from onbudget.stores.redis_keys import RedisKeys

    return RedisKeys(url, name)


class Store:
    """One app's limits and keys. After `close`, the next use opens them again."""

    def __init__(self, settings: RequestSettings) -> None:
        if settings.store is None and under_kubernetes():
            raise ConfigError(
                "Under Kubernetes, store has no default: replicas with a store each would repeat "
                'each other\'s writes and multiply the limits. Set store = "redis://HOST:6379" and '
                'a name, or store = "embedded" if there is only ever one replica.'
            )
        self._url = redis_url(settings)
        self.embedded = self._url is None
        self.root = store_root(settings)
        self.name = settings.name
        """With none in the settings, the middleware finds one before the first use."""
        self.limits: Limits | None = None
        self._keeper: Keeper | None = None
        self._opening = threading.Lock()

    async def open_limits(self) -> Limits:
        return await asyncio.to_thread(self._open_limits, clock())

    def keeper(self) -> Keeper:
        assert self.name is not None
        self._keeper = self._keeper or Keeper(open_keys(self._url, self.root, self.name))
        return self._keeper

    async def close(self) -> None:
        parts, self.limits, self._keeper = (self._keeper, self.limits), None, None
        for part in parts:
            if part is not None:
                await asyncio.to_thread(part.close)

    def _open_limits(self, clock: Clock) -> Limits:
        assert self.name is not None
        with self._opening:
            if self.limits is not None:
                return self.limits
            local = shared_buckets(app_folder(self.root, self.name), clock)
            if self._url is None:
                self.limits = local
            else:
                from onbudget.stores.redis_limits import RedisLimits

                self.limits = RedisLimits(self._url, self.name, local)
            return self.limits
