"""`AsyncClient` and `Client`: httpx2's own, with a policy and our pool."""

import math
import time
from contextvars import ContextVar
from typing import Any, Unpack

import httpx2

from onbudget.client.drivers import refuse_hedge, run_async, run_sync
from onbudget.client.exchange import Caller, Journey, checked
from onbudget.client.httpx.exchanges import UNWRITTEN, AsyncExchange, BlockingExchange, origin
from onbudget.client.httpx.options import POLICY, ClientOptions, takes_policy, verb
from onbudget.core.alarms import Clock, alarms
from onbudget.core.errors import ConfigError
from onbudget.core.policy import Policy, Pool, outlasting

# httpx2 passes nothing but the request from `send` down to each hop, and auth may swap that.
_journey: ContextVar[Journey] = ContextVar("onbudget.journey")


class _Common:
    follow_redirects: bool

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        pool = options.pop("pool", None)
        if pool is not None and "limits" in options:
            raise ConfigError("pool and limits both set the pool. Give one of them.")
        self._caller = Caller(options.pop("policy", None), options.pop("attempt_log", None))
        self._pool_limits = (
            _from_limits(options["limits"]) if "limits" in options else pool or Pool()
        )
        super().__init__(**{"timeout": UNWRITTEN, **options})

    @property
    def policy(self) -> Policy:
        return self._caller.policy

    def _set_out(
        self, request: httpx2.Request, policy: Policy | None, clock: Clock, options: dict[str, Any]
    ) -> Journey:
        self._set_timeout(request)  # type: ignore[attr-defined]
        policy = checked(policy or request.extensions.get(POLICY, self._caller.policy))
        limits = [each for each in request.extensions["timeout"].values() if each is not UNWRITTEN]
        if limits:
            policy = outlasting(policy, max(math.inf if each is None else each for each in limits))
        follows = options.get("follow_redirects")
        follows = follows if isinstance(follows, bool) else self.follow_redirects
        streamed = options.get("stream", False)
        journey = Journey(self._caller, policy, clock, streamed=streamed, follows=follows)
        journey.home = origin(request.url)  # The first hop may be auth's, to fetch a token.
        return journey


def _from_limits(limits: httpx2.Limits) -> Pool:
    """The pool that httpx2's `limits=` asks for. There, `None` means no limit."""
    unlimited = 2**31
    idle = (
        unlimited if limits.max_keepalive_connections is None else limits.max_keepalive_connections
    )
    expiry = math.inf if limits.keepalive_expiry is None else limits.keepalive_expiry
    return Pool(
        max_idle=idle,
        max_idle_per_host=idle,
        idle_timeout=expiry,
        max_open=limits.max_connections,
        max_per_host=limits.max_connections or unlimited,
    )


class AsyncClient(_Common, httpx2.AsyncClient):
    """`httpx2.AsyncClient`, with every call kept inside a policy and the current deadline.

    Args:
        policy: The policy of each call. Every request method takes one too.
        pool: How connections are kept.
        attempt_log: A file to which each call's attempts are written, for `onbudget plan`.
        options: httpx2's own.
    """

    build_request = takes_policy(httpx2.AsyncClient.build_request)
    request = takes_policy(httpx2.AsyncClient.request)
    stream = takes_policy(httpx2.AsyncClient.stream)
    sse = takes_policy(httpx2.AsyncClient.sse)
    get = verb(httpx2.AsyncClient.get)  # type: ignore[assignment]
    head = verb(httpx2.AsyncClient.head)  # type: ignore[assignment]
    options = verb(httpx2.AsyncClient.options)  # type: ignore[assignment]
    query = verb(httpx2.AsyncClient.query)  # type: ignore[assignment]
    post = verb(httpx2.AsyncClient.post)  # type: ignore[assignment]
    put = verb(httpx2.AsyncClient.put)  # type: ignore[assignment]
    patch = verb(httpx2.AsyncClient.patch)  # type: ignore[assignment]
    delete = verb(httpx2.AsyncClient.delete)  # type: ignore[assignment]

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


class Client(_Common, httpx2.Client):
    """`httpx2.Client`, with the arguments and the rules of `AsyncClient`. It cannot hedge."""

    build_request = takes_policy(httpx2.Client.build_request)
    request = takes_policy(httpx2.Client.request)
    stream = takes_policy(httpx2.Client.stream)
    sse = takes_policy(httpx2.Client.sse)
    get = verb(httpx2.Client.get)  # type: ignore[assignment]
    head = verb(httpx2.Client.head)  # type: ignore[assignment]
    options = verb(httpx2.Client.options)  # type: ignore[assignment]
    query = verb(httpx2.Client.query)  # type: ignore[assignment]
    post = verb(httpx2.Client.post)  # type: ignore[assignment]
    put = verb(httpx2.Client.put)  # type: ignore[assignment]
    patch = verb(httpx2.Client.patch)  # type: ignore[assignment]
    delete = verb(httpx2.Client.delete)  # type: ignore[assignment]

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        from onbudget.client.httpx.pools import bound_by_deadlines

        super().__init__(**options)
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
