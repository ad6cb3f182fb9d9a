"""The rate limit: token buckets for the server, for a route, and for each caller of either."""

import asyncio
import threading
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from onbudget.config.settings import LimitSettings, RouteSettings
from onbudget.deadlines.timers import Clock, clock
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.callers import Callers
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.problems import send_problem
from onbudget.middleware.ratelimit.shared_buckets import Bucket, SharedBuckets, shared_buckets

if TYPE_CHECKING:
    from onbudget.middleware.ratelimit.redis_buckets import RedisBuckets


def has_rate_limit(*tables: LimitSettings) -> bool:
    return any(table.rate or table.caller_rate for table in tables)


class LazyBucketStore:
    """No call to `store` fails. If it cannot share its buckets, it keeps them locally."""

    def __init__(self, url: str | None) -> None:
        self.url = url
        self.store: SharedBuckets | RedisBuckets | None = None
        self.table: SharedBuckets | None = None
        """It is kept after `store` is closed, so that the next one does not start full."""
        self._lock = threading.Lock()

    def move_to(self, folder: Path, name: str) -> None:
        self._location, self.table = (folder, name), None

    def open(self, clock: Clock) -> None:
        """Set `store`, unless the app moves meanwhile. It blocks."""
        with self._lock:
            if self.store is not None:
                return
            folder, name = location = self._location
            table = shared_buckets(folder, clock, self.table)
            store: SharedBuckets | RedisBuckets = table
            if self.url is not None:
                from onbudget.middleware.ratelimit import redis_buckets

                store = redis_buckets.RedisBuckets(self.url, name, table)
            if location is self._location:
                self.store, self.table = store, table
            else:
                store.close()


class RateLimitLayer:
    def __init__(
        self,
        app: App,
        server: LimitSettings,
        routes: Mapping[str, RouteSettings],
        callers: Callers,
        buckets: LazyBucketStore,
    ) -> None:
        self._app, self._callers, self._buckets = app, callers, buckets
        default = _RouteBuckets({"": server})
        self._routes: dict[str | None, _RouteBuckets] = {None: default} | {
            name: _RouteBuckets({"": server, name: route}) if has_rate_limit(route) else default
            for name, route in routes.items()
        }

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """It is not a coroutine, because most requests have nothing to wait for here."""
        context = scope[CONTEXT]
        name = context.route.name
        if scope.get("method") == "OPTIONS" and context.cors.is_free_preflight(scope, name):
            return self._app(scope, receive, send)
        route = self._routes[name]
        if route.prepaid > 0:
            route.prepaid -= 1
            return self._app(scope, receive, send)
        buckets = route.shared
        if route.per_caller:
            caller = self._callers.name_or_address(scope)
            buckets = buckets + [bucket.for_caller(caller) for bucket in route.per_caller]
        if not buckets:
            return self._app(scope, receive, send)
        if (store := self._buckets.store) is None:
            return self._open_store(scope, receive, send)
        # Only the embedded store takes batches, since it answers before another request can ask.
        if route.batch_size and self._buckets.url is None and store.take(route.batch) == 0.0:
            route.prepaid = route.batch_size - 1
        elif wait := store.take(buckets):
            return self._admit_or_refuse(wait, scope, receive, send)
        return self._app(scope, receive, send)

    async def _open_store(self, scope: Scope, receive: Receive, send: Send) -> None:
        await asyncio.to_thread(self._buckets.open, clock())
        await self(scope, receive, send)

    async def _admit_or_refuse(
        self, answer: float | Awaitable[float], scope: Scope, receive: Receive, send: Send
    ) -> None:
        if wait := answer if isinstance(answer, float) else await answer:
            detail = "The rate limit has been reached."
            await send_problem(scope, send, 429, "rate_limited", detail, retry_after=wait)
        else:
            await self._app(scope, receive, send)


class _RouteBuckets:
    """The buckets that apply to one route.

    At high rates, a worker takes a batch of tokens at once, which saves two system calls for each
    request. A batch is at most a millisecond of the rate, and a hundredth of the burst.
    """

    def __init__(self, tables: Mapping[str, LimitSettings]) -> None:
        self.shared: list[Bucket] = []
        self.per_caller: list[Bucket] = []
        size = 64.0
        for name, table in tables.items():
            if table.rate and table.burst:
                self.shared.append(Bucket.of(f"all {name}", table.rate, table.burst))
                size = min(size, table.rate / 1000, table.burst / 100)
            if table.caller_rate and table.caller_burst:
                bucket = Bucket.of(f"each {name}", table.caller_rate, table.caller_burst)
                self.per_caller.append(bucket)
        self.batch_size = int(size) if size >= 2 and not self.per_caller else 0
        self.batch = [each._replace(cost=each.cost * self.batch_size) for each in self.shared]
        self.prepaid = 0
