"""The rate limit: token buckets for the server, for a route, and for each caller of either."""

from collections.abc import Awaitable, Mapping

from onbudget.config.settings import LimitSettings, RouteSettings
from onbudget.middleware.asgi import App, Receive, Scope, Send
from onbudget.middleware.callers import Callers
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.problems import send_problem
from onbudget.middleware.ratelimit.bucket import Bucket
from onbudget.middleware.storage.store import Store


def limits_rate(server: LimitSettings, routes: Mapping[str, RouteSettings]) -> bool:
    return any(limits.rate or limits.caller_rate for limits in (server, *routes.values()))


class RateLimitLayer:
    def __init__(
        self,
        app: App,
        server: LimitSettings,
        routes: Mapping[str, RouteSettings],
        callers: Callers,
        store: Store,
    ) -> None:
        self._app, self._callers, self._store = app, callers, store
        unlisted = _Gate({"": server})
        self._gates: dict[str | None, _Gate] = {None: unlisted} | {
            name: _Gate({"": server, name: route}) if route.rate or route.caller_rate else unlisted
            for name, route in routes.items()
        }

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        context = scope[CONTEXT]
        if context.cors.is_free_preflight(scope):
            return self._app(scope, receive, send)
        gate = self._gates[context.route.name]
        if gate.in_hand > 0:
            gate.in_hand -= 1
            return self._app(scope, receive, send)
        return self._check(gate, scope, receive, send)

    async def _check(self, gate: "_Gate", scope: Scope, receive: Receive, send: Send) -> None:
        buckets = gate.shared
        if gate.own:
            caller = self._callers.name_or_address(scope)
            buckets = buckets + [bucket.for_caller(caller) for bucket in gate.own]
        if buckets:
            limits = self._store.limits or await self._store.open_limits()
            # Only from the embedded store, which answers before another request can ask too.
            if gate.handful and self._store.embedded and limits.take(gate.handfuls) == 0.0:
                gate.in_hand = gate.handful - 1
            elif wait := await _settled(limits.take(buckets)):
                detail = "The rate limit has been reached."
                await send_problem(scope, send, 429, "rate_limited", detail, retry_after=wait)
                return
        await self._app(scope, receive, send)


async def _settled(wait: float | Awaitable[float]) -> float:
    return wait if isinstance(wait, float) else await wait


class _Gate:
    """The buckets of one route: those that all callers share, and those that each has alone.

    At high rates the check itself would be a burden, so a worker takes a handful of tokens at
    once. That is at most a millisecond of the rate and a hundredth of the burst.
    """

    def __init__(self, tables: Mapping[str, LimitSettings]) -> None:
        self.shared: list[Bucket] = []
        self.own: list[Bucket] = []
        most = 64.0
        for name, limits in tables.items():
            if limits.rate and limits.burst:
                self.shared.append(Bucket.of(f"all {name}", limits.rate, limits.burst))
                most = min(most, limits.rate / 1000, limits.burst / 100)
            if limits.caller_rate and limits.caller_burst:
                self.own.append(Bucket.of(f"each {name}", limits.caller_rate, limits.caller_burst))
        self.handful = int(most) if most >= 2 and not self.own else 0
        self.handfuls = [each._replace(cost=each.cost * self.handful) for each in self.shared]
        self.in_hand = 0
