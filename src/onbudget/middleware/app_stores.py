"""The key store and the bucket store of one middleware: where they are, and when they close."""

import asyncio
import os
from collections.abc import Sequence

from onbudget.config.settings import RequestSettings
from onbudget.middleware.asgi import Scope
from onbudget.middleware.idempotency.stores.opening import LazyKeyStore
from onbudget.middleware.ratelimit.opening import LazyBucketStore
from onbudget.middleware.storage import command_line, folders, naming
from onbudget.middleware.storage.platforms import refuse_default_store
from onbudget.middleware.storage.redis_url import redis_url
from onbudget.middleware.storage.server_calls import is_from_server, server_loops

_MAX_ADDRESSES = 16
"""An adapter such as Mangum takes the address from the Host header, so there may be any number."""


class AppStores:
    """`apps` are the middleware and the app inside it. A closed store opens again when needed."""

    def __init__(self, settings: RequestSettings, apps: Sequence[object]) -> None:
        url = redis_url(settings)
        self.keys = LazyKeyStore(url, settings.max_store_size)
        self.buckets = LazyBucketStore(url)
        self._settings, self._apps, self._root = settings, apps, folders.store_root(settings)
        self._served: bool | None = None
        """`None` until the first call. Once it is true, it stays true."""
        self._addresses: set[str] = set()
        self._lifespans = 0
        # Under any other program, only the first call shows whether the app is served.
        if settings.store is None and command_line.server():
            refuse_default_store()

    async def locate(self, scope: Scope) -> bool:
        """Choose where the stores are. Return whether that is final for calls to this address."""
        in_test = os.getpid() in folders.test_processes
        if not self._served:
            served = not in_test and asyncio.get_running_loop() in server_loops
            if self._served is None and not (in_test or served):
                served = bool(command_line.server() or command_line.named_app())
            if served != self._served:  # A script may call its app in-process, and then serve it.
                await self._move(scope, served, in_test)
        server = scope.get("server") if is_from_server(scope) else None
        if len(self._addresses) < _MAX_ADDRESSES and str(server) not in self._addresses:
            self._addresses.add(str(server))
            if self._settings.idempotency:
                await self.keys.add_addresses(naming.addresses(server))
        return bool(self._served) or in_test

    async def end_lifespan(self) -> None:
        """Store the last outcomes. The process may exit next, but it may also go on.

        For example, Mangum runs a whole lifespan around each request. So the buckets keep their
        state, and from the second lifespan on, the stores stay open until the process exits.
        """
        self._lifespans += 1
        if self._lifespans == 1:
            await self._close_stores()
        elif self.keys.store is not None:
            await self.keys.store.flush()

    async def close(self) -> None:
        await self._close_stores()
        self.buckets.table = None

    async def _move(self, scope: Scope, served: bool, in_test: bool) -> None:
        settings = self._settings
        if served and settings.store is None:
            refuse_default_store()
        # Tests and scripts must not find the keys of their last run, or those of a real server.
        is_permanent = served or bool(settings.store_dir)
        root = self._root if is_permanent else folders.temporary_root()
        if settings.name or in_test or not is_permanent:
            name = settings.name or naming.unique_name(scope)
            location = naming.Location(root, name, name)
        else:
            location = naming.command_location(root, scope, self._apps)
            if not served:  # A test that makes a new app expects full buckets.
                location = location._replace(buckets_name=naming.unique_name(scope))
        self._served, self._addresses = served, set()
        self.keys.move_to(location)
        self.buckets.move_to(location)
        await self._close_stores()

    async def _close_stores(self) -> None:
        keys, buckets = self.keys.store, self.buckets.store
        self.keys.store = self.buckets.store = None
        if keys is not None:
            await asyncio.to_thread(keys.close)
        if buckets is not None:
            await asyncio.to_thread(buckets.close)
