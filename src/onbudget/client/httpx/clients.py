"""`AsyncClient` and `Client`: httpx2's own, with a policy and our pool."""

import math
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Unpack

import httpx2

# From their own module, so that a test which has replaced `httpx2.Client` cannot become our base.
from httpx2._client import AsyncClient as AsyncBase
from httpx2._client import Client as Base
from httpx2._transports.default import AsyncHTTPTransport, HTTPTransport

from onbudget.client.httpx.auth import RenewableAuth
from onbudget.client.httpx.exchanges import DEFAULT_TIMEOUT, AsyncExchange, BlockingExchange, origin
from onbudget.client.httpx.options import POLICY, ClientOptions, takes_policy, verb
from onbudget.client.pool_settings import Pool
from onbudget.client.redirects import RedirectChain
from onbudget.client.state import ClientState, check_policy
from onbudget.deadlines.timers import Clock, loop_timers
from onbudget.errors import ConfigError
from onbudget.retries.hooks import Hooks
from onbudget.retries.policy import Policy
from onbudget.retries.runners import refuse_hedge, run_async, run_sync

# httpx2 passes nothing but the request from `send` down to each hop, and auth may swap that.
_chain: ContextVar[RedirectChain] = ContextVar("onbudget.chain")


class _Common:
    auth: httpx2.Auth | None
    follow_redirects: bool
    _transport_for_url: Callable[[httpx2.URL], Any]

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        pool = options.pop("pool", None)
        if pool is not None and "limits" in options:
            raise ConfigError("pool and limits both set the pool. Give one of them.")
        hooks = Hooks(options.pop("on_attempt", None), options.pop("retry_if", None))
        self._onbudget = ClientState(
            options.pop("policy", None), options.pop("attempt_log", None), hooks
        )
        self._pool_limits = (
            _from_limits(options["limits"]) if "limits" in options else pool or Pool()
        )
        super().__init__(**{"timeout": DEFAULT_TIMEOUT, **options})
        self._users_pools = []
        for transport in (options.get("transport"), *(options.get("mounts") or {}).values()):
            if isinstance(transport, HTTPTransport | AsyncHTTPTransport):
                from onbudget.client.httpx.pools import UsersPool

                self._users_pools.append(UsersPool(transport._pool))

    @property
    def policy(self) -> Policy:
        return self._onbudget.policy

    def _start_chain(
        self, request: httpx2.Request, policy: Policy | None, clock: Clock, options: dict[str, Any]
    ) -> RedirectChain:
        self._set_timeout(request)  # type: ignore[attr-defined]
        policy = check_policy(policy or request.extensions.get(POLICY, self._onbudget.policy))
        follows_redirects = options.get("follow_redirects")
        follows_redirects = (
            follows_redirects if isinstance(follows_redirects, bool) else self.follow_redirects
        )
        streamed = options.get("stream", False)
        chain = RedirectChain(
            self._onbudget, policy, clock, streamed=streamed, follows_redirects=follows_redirects
        )
        chain.first_origin = origin(request.url)  # The first hop may be auth's, to fetch a token.
        timeouts = request.extensions["timeout"]
        if limits := [each for each in timeouts.values() if each is not DEFAULT_TIMEOUT]:
            read = timeouts.get("read")
            longest = max(math.inf if each is None else each for each in limits)
            chain.fit_timeouts(longest, None if read is DEFAULT_TIMEOUT else read)
        auth = options.get("auth", httpx2.USE_CLIENT_DEFAULT)
        if (auth := self.auth if auth is httpx2.USE_CLIENT_DEFAULT else auth) is not None:
            chain.auth = RenewableAuth.around(auth)
            options["auth"] = chain.auth or auth
        for pool in self._users_pools:
            pool.leave_parents_connections()
        return chain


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


class AsyncClient(_Common, AsyncBase):
    """`httpx2.AsyncClient`, with every call kept inside a policy and the current deadline.

    Args:
        policy: The policy of each call. Every request method takes one too.
        pool: How connections are kept.
        attempt_log: A file to which each call's attempts are written, for `onbudget plan`.
        options: httpx2's own.
    """

    _own_transports: tuple[object, ...] = ()

    build_request = takes_policy(AsyncBase.build_request)
    request = takes_policy(AsyncBase.request)
    stream = takes_policy(AsyncBase.stream)
    sse = takes_policy(AsyncBase.sse)
    get = verb(AsyncBase.get)  # type: ignore[assignment]
    head = verb(AsyncBase.head)  # type: ignore[assignment]
    options = verb(AsyncBase.options)  # type: ignore[assignment]
    query = verb(AsyncBase.query)  # type: ignore[assignment]
    post = verb(AsyncBase.post)  # type: ignore[assignment]
    put = verb(AsyncBase.put)  # type: ignore[assignment]
    patch = verb(AsyncBase.patch)  # type: ignore[assignment]
    delete = verb(AsyncBase.delete)  # type: ignore[assignment]

    async def send(
        self, request: httpx2.Request, *, policy: Policy | None = None, **options: Any
    ) -> httpx2.Response:
        token = _chain.set(self._start_chain(request, policy, loop_timers().clock, options))
        try:
            return await super().send(request, **options)
        finally:
            _chain.reset(token)

    async def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = AsyncExchange(self, _chain.get(), request)
        return await run_async(exchange.call, exchange, loop_timers())

    def _uses_other_sockets(self, url: httpx2.URL) -> bool:
        """Whether the sockets that serve `url` are out of our reach."""
        return self._transport_for_url(url) not in self._own_transports

    def _init_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return options.get("transport") or self._pooled(super()._init_transport(*args, **options))

    def _init_proxy_transport(self, *args: Any, **options: Any) -> httpx2.AsyncBaseTransport:
        return self._pooled(super()._init_proxy_transport(*args, **options))

    def _pooled(self, transport: Any) -> httpx2.AsyncBaseTransport:
        from onbudget.client.httpx.pools import AsyncPool

        transport._pool = AsyncPool(transport._pool, self._pool_limits)
        self._own_transports += (transport,)
        return transport  # type: ignore[no-any-return]

    async def aclose(self) -> None:
        await super().aclose()
        await self._onbudget.aclose()

    async def __aexit__(self, *error: Any) -> None:
        await super().__aexit__(*error)
        await self._onbudget.aclose()


class Client(_Common, Base):
    """`httpx2.Client`, with the arguments and the rules of `AsyncClient`. It cannot hedge."""

    build_request = takes_policy(Base.build_request)
    request = takes_policy(Base.request)
    stream = takes_policy(Base.stream)
    sse = takes_policy(Base.sse)
    get = verb(Base.get)  # type: ignore[assignment]
    head = verb(Base.head)  # type: ignore[assignment]
    options = verb(Base.options)  # type: ignore[assignment]
    query = verb(Base.query)  # type: ignore[assignment]
    post = verb(Base.post)  # type: ignore[assignment]
    put = verb(Base.put)  # type: ignore[assignment]
    patch = verb(Base.patch)  # type: ignore[assignment]
    delete = verb(Base.delete)  # type: ignore[assignment]

    def __init__(self, **options: Unpack[ClientOptions]) -> None:
        super().__init__(**options)
        refuse_hedge(self.policy)
        self._onbudget.hooks.refuse_async()

    def send(
        self, request: httpx2.Request, *, policy: Policy | None = None, **options: Any
    ) -> httpx2.Response:
        chain = self._start_chain(request, policy, time.monotonic, options)
        refuse_hedge(chain.policy)
        token = _chain.set(chain)
        try:
            return super().send(request, **options)
        finally:
            _chain.reset(token)

    def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = BlockingExchange(self, _chain.get(), request)
        return run_sync(exchange.call, exchange)

    def _uses_other_sockets(self, url: httpx2.URL) -> bool:
        return not isinstance(self._transport_for_url(url), HTTPTransport)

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
        self._onbudget.close()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._onbudget.close()
