"""`AsyncClient` and `Client`: httpx2's own, with a policy and our pool."""

import functools
import inspect
import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import httpx2

from onbudget.client.drivers import refuse_hedge, run_async, run_sync
from onbudget.client.exchange import Caller, Journey, LogPath, checked
from onbudget.client.httpx.exchanges import AsyncExchange, BlockingExchange
from onbudget.core.alarms import Clock, alarms
from onbudget.core.errors import ConfigError
from onbudget.core.policy import Policy, Pool, outlasting

R = TypeVar("R")

_POLICY = "onbudget.policy"
# httpx2 passes nothing but the request from `send` down to each hop, and auth may swap that.
_journey: ContextVar[Journey] = ContextVar("onbudget.journey")


def _takes_policy(method: Callable[..., R]) -> Callable[..., R]:
    """Add `policy=` to one of httpx2's request methods."""

    def call(*args: Any, policy: Policy | None = None, **options: Any) -> Any:
        if policy is not None:
            options["extensions"] = {**(options.get("extensions") or {}), _POLICY: checked(policy)}
        return method(*args, **options)

    async def call_async(*args: Any, **options: Any) -> Any:
        return await call(*args, **options)

    wrapper: Callable[..., Any] = call_async if inspect.iscoroutinefunction(method) else call
    return functools.wraps(method)(wrapper)


class _Governed:
    """What the two clients have in common."""

    follow_redirects: bool

    def __init__(
        self,
        *,
        policy: Policy | None = None,
        pool: Pool | None = None,
        attempt_log: LogPath = None,
        **options: Any,
    ) -> None:
        if pool is not None and "limits" in options:
            raise ConfigError("pool and limits both set the pool. Give one of them.")
        self._caller = Caller(policy, attempt_log)
        self._pool_limits = (
            _from_limits(options["limits"]) if "limits" in options else pool or Pool()
        )
        # The policy stands in for httpx2's default of 5 s for each phase.
        super().__init__(**{"timeout": None, **options})

    @property
    def policy(self) -> Policy:
        return self._caller.policy

    def _set_out(
        self, request: httpx2.Request, policy: Policy | None, clock: Clock, options: dict[str, Any]
    ) -> Journey:
        self._set_timeout(request)  # type: ignore[attr-defined]
        policy = checked(policy or request.extensions.get(_POLICY, self._caller.policy))
        if written := [limit for limit in request.extensions["timeout"].values() if limit]:
            policy = outlasting(policy, max(written))
        follows = options.get("follow_redirects")
        return Journey(
            self._caller,
            policy,
            clock,
            streamed=options.get("stream", False),
            follows=follows if isinstance(follows, bool) else self.follow_redirects,
        )


def _from_limits(limits: httpx2.Limits) -> Pool:
    """The pool that httpx2's `limits=` asks for. There, `None` means no limit."""
    unlimited = 2**31
    idle = (
        unlimited if limits.max_keepalive_connections is None else limits.max_keepalive_connections
    )
    expiry = math.inf if limits.keepalive_expiry is None else limits.keepalive_expiry
    pool = Pool(max_idle=idle, max_idle_per_host=idle, idle_timeout=expiry)
    return replace(
        pool, max_open=limits.max_connections, max_per_host=limits.max_connections or unlimited
    )


class AsyncClient(_Governed, httpx2.AsyncClient):
    """`httpx2.AsyncClient`, with every call kept inside a policy and the current deadline.

    Args:
        policy: The policy of each call. Every request method takes one too.
        pool: How connections are kept.
        attempt_log: A file to which each call's attempts are written, for `onbudget plan`.
        options: httpx2's own.
    """

    build_request = _takes_policy(httpx2.AsyncClient.build_request)
    request = _takes_policy(httpx2.AsyncClient.request)
    stream = _takes_policy(httpx2.AsyncClient.stream)
    sse = _takes_policy(httpx2.AsyncClient.sse)
    get = _takes_policy(httpx2.AsyncClient.get)
    head = _takes_policy(httpx2.AsyncClient.head)
    options = _takes_policy(httpx2.AsyncClient.options)
    query = _takes_policy(httpx2.AsyncClient.query)
    post = _takes_policy(httpx2.AsyncClient.post)
    put = _takes_policy(httpx2.AsyncClient.put)
    patch = _takes_policy(httpx2.AsyncClient.patch)
    delete = _takes_policy(httpx2.AsyncClient.delete)

    async def send(
        self, request: httpx2.Request, *, policy: Policy | None = None, **options: Any
    ) -> httpx2.Response:
        token = _journey.set(self._set_out(request, policy, alarms().clock, options))
        try:
            return await super().send(request, **options)
        finally:
            _journey.reset(token)

    async def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = AsyncExchange(self, _journey.get(), request)
        return await run_async(exchange.call, exchange, alarms())

    def _init_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return options.get("transport") or self._pooled(super()._init_transport(*args, **options))

    def _init_proxy_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return self._pooled(super()._init_proxy_transport(*args, **options))

    def _pooled(self, transport: Any) -> httpx2.AsyncBaseTransport:
        from onbudget.client.httpx.pools import AsyncPool

        transport._pool = AsyncPool(transport._pool, self._pool_limits)
        return transport  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        await super().aclose()
        await self._caller.aclose()

    async def __aexit__(self, *error: Any) -> None:
        await super().__aexit__(*error)
        await self._caller.aclose()


class Client(_Governed, httpx2.Client):
    """`httpx2.Client`, with the arguments and the rules of `AsyncClient`. It cannot hedge."""

    build_request = _takes_policy(httpx2.Client.build_request)
    request = _takes_policy(httpx2.Client.request)
    stream = _takes_policy(httpx2.Client.stream)
    sse = _takes_policy(httpx2.Client.sse)
    get = _takes_policy(httpx2.Client.get)
    head = _takes_policy(httpx2.Client.head)
    options = _takes_policy(httpx2.Client.options)
    query = _takes_policy(httpx2.Client.query)
    post = _takes_policy(httpx2.Client.post)
    put = _takes_policy(httpx2.Client.put)
    patch = _takes_policy(httpx2.Client.patch)
    delete = _takes_policy(httpx2.Client.delete)

    def __init__(self, *, policy: Policy | None = None, **options: Any) -> None:
        from onbudget.client.httpx.pools import bound_by_deadlines

        super().__init__(policy=policy, **options)
        refuse_hedge(self.policy)
        for transport in (options.get("transport"), *(options.get("mounts") or {}).values()):
            if isinstance(transport, httpx2.HTTPTransport):
                bound_by_deadlines(transport._pool)

    def send(
        self, request: httpx2.Request, *, policy: Policy | None = None, **options: Any
    ) -> httpx2.Response:
        journey = self._set_out(request, policy, time.monotonic, options)
        refuse_hedge(journey.policy)
        token = _journey.set(journey)
        try:
            return super().send(request, **options)
        finally:
            _journey.reset(token)

    def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = BlockingExchange(self, _journey.get(), request)
        return run_sync(exchange.call, exchange)

    def _init_transport(self, *args: Any, **options: Any) -> httpx2.BaseTransport:
        return options.get("transport") or self._pooled(super()._init_transport(*args, **options))

    def _init_proxy_transport(self, *args: Any, **options: Any) -> httpx2.BaseTransport:
        return self._pooled(super()._init_proxy_transport(*args, **options))

    def _pooled(self, transport: Any) -> httpx2.BaseTransport:
        from onbudget.client.httpx.pools import BlockingPool

        transport._pool = BlockingPool(transport._pool, self._pool_limits)
        return transport  # type: ignore[no-any-return]

    def close(self) -> None:
        super().close()
        self._caller.close()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._caller.close()
