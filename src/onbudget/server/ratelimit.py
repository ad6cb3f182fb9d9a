"""The rate limit: token buckets for the server, for a route, and for each caller of either."""

from collections.abc import Mapping

from onbudget.core.bucket import Bucket
from onbudget.core.settings import Limits, RouteSettings
from onbudget.server.asgi import VISIT, App, Receive, Scope, Send, send_problem
from onbudget.server.callers import Callers
from onbudget.stores.store import Store


def limits_rate(server: Limits, routes: Mapping[str, RouteSettings]) -> bool:
    return any(limits.rate or limits.caller_rate for limits in (server, *routes.values()))


class RateLimitLayer:
    def __init__(
        self,
        app: App,
        server: Limits,
        routes: Mapping[str, RouteSettings],
        callers: Callers,
        store: Store,
    ) -> None:
        self._app, self._callers, self._store = app, callers, store
        self._unlisted = _buckets({"": server})
        self._listed = {name: _buckets({"": server, name: route}) for name, route in routes.items()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        buckets, for_each_caller = self._listed.get(scope[VISIT].route.name, self._unlisted)
        if for_each_caller:
            caller = self._callers.name_or_address(scope)
            buckets = buckets + [bucket.for_caller(caller) for bucket in for_each_caller]
        if buckets:
            wait = (self._store.limits or await self._store.open_limits()).take(buckets)
            if not isinstance(wait, float):
                wait = await wait
            if wait:
                detail = "The rate limit has been reached."
                await send_problem(scope, send, 429, "rate_limited", detail, retry_after=wait)
                return
        await self._app(scope, receive, send)


def _buckets(tables: Mapping[str, Limits]) -> tuple[list[Bucket], list[Bucket]]:
    """Those that all callers share, and those of which each has their own."""
    shared, own = [], []
    for name, limits in tables.items():
        if limits.rate and limits.burst:
            shared.append(Bucket.of(f"all {name}", limits.rate, limits.burst))
        if limits.caller_rate and limits.caller_burst:
            own.append(Bucket.of(f"each {name}", limits.caller_rate, limits.caller_burst))
    return shared, own
