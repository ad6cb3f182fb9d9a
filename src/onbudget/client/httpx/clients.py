"""`AsyncClient` and `Client`: httpx2's own, with a policy and our pool."""

from __future__ import annotations

import functools
import inspect
import math
import os
import time
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Unpack

import httpx2
from httpx2 import _content, _multipart
from httpx2._transports.default import AsyncHTTPTransport, HTTPTransport

from onbudget.client.exchange import RedirectChain
from onbudget.client.httpx.auth import RenewableAuth
from onbudget.client.httpx.exchanges import DEFAULT_TIMEOUT, AsyncExchange, SyncExchange, origin
from onbudget.client.pool_settings import Pool
from onbudget.client.state import ClientState, check_policy
from onbudget.deadlines.timers import loop_timers
from onbudget.errors import ConfigError
from onbudget.private_names import require
from onbudget.retries.hooks import Hooks
from onbudget.retries.policy import Policy
from onbudget.retries.runners import refuse_hedge, run_async, run_sync

if TYPE_CHECKING:
    from onbudget.client.httpx.method_types import (
        AsyncBase,
        AsyncOptions,
        SendOptions,
        SyncBase,
        SyncOptions,
    )
else:
    # From their own module, so that a test's mock of `httpx2.Client` cannot become our base.
    from httpx2._client import AsyncClient as AsyncBase
    from httpx2._client import Client as SyncBase

# Without this check, a renamed method that we override would turn retries off silently.
# A transport of ours would be the public way. But a client that is given a transport ignores its
# TLS and proxy settings, and a transport cannot run auth or store cookies for a retry.
_METHODS = "_send_single_request _transport_for_url _init_transport _init_proxy_transport"
require("httpx2", (SyncBase, _METHODS), (AsyncBase, _METHODS))
# Nothing public says whether a body can be sent again, or rewinds it.
require(
    "httpx2",
    (_content.ByteStream(b""), "_stream"),
    (_content.IteratorByteStream([]), "_stream _is_stream_consumed"),
    (_multipart.MultipartStream({}, {}, b"-"), "fields"),
)

_POLICY = "onbudget.policy"
"""The request extension that takes a method's `policy=` to `send`."""

# httpx2 passes only the request from `send` down to each redirect, and auth may replace that.
_chain: ContextVar[RedirectChain] = ContextVar("onbudget.chain")


class _Common:
    auth: httpx2.Auth | None
    follow_redirects: bool
    timeout: httpx2.Timeout

    def __init__(self, **options: Any) -> None:
        pool = options.pop("pool", None)
        if pool is not None and "limits" in options:
            raise ConfigError("pool and limits both set the pool. Give one of them.")
        hooks = Hooks(options.pop("on_attempt", None), options.pop("retry_if", None))
        self._onbudget = ClientState(
            options.pop("policy", None), options.pop("attempt_log", None), hooks
        )
        self._limits = _from_limits(options["limits"]) if "limits" in options else pool or Pool()
        self._own_transports: list[object] = []
        super().__init__(**{"timeout": DEFAULT_TIMEOUT, **options})
        self._users_pools: list[Any] = []
        for transport in (options.get("transport"), *(options.get("mounts") or {}).values()):
            if isinstance(transport, HTTPTransport | AsyncHTTPTransport):
                from onbudget.client.httpx.pools import adopt

                adopt(transport._pool)
                self._users_pools.append(transport._pool)

    @property
    def policy(self) -> Policy:
        return self._onbudget.policy

    def _init_transport(self, *args: Any, **options: Any) -> Any:
        make = super()._init_transport  # type: ignore[misc]
        return options.get("transport") or self._with_pool(make(*args, **options), options, False)

    def _init_proxy_transport(self, *args: Any, **options: Any) -> Any:
        make = super()._init_proxy_transport  # type: ignore[misc]
        return self._with_pool(make(*args, **options), options, True)

    def _with_pool(self, transport: Any, options: dict[str, Any], proxied: bool) -> Any:
        # httpx2 loads httpcore2 only when it makes a transport, and so do we.
        from onbudget.client.httpx.pools import AsyncPool, SyncPool

        kind = AsyncPool if isinstance(self, AsyncBase) else SyncPool
        # Without TLS nothing is negotiated, so the user must have ruled HTTP/1 out.
        cleartext = not (proxied or options["http1"])
        transport._pool = kind(transport._pool, self._limits, options["http2"], cleartext)
        self._own_transports.append(transport)
        return transport

    def _start_chain(
        self, request: httpx2.Request, policy: Policy | None, stream: bool, options: SendOptions
    ) -> RedirectChain:
        policy = check_policy(policy or request.extensions.get(_POLICY, self._onbudget.policy))
        follows = options.get("follow_redirects")
        follows = follows if isinstance(follows, bool) else self.follow_redirects
        # The origin is given here, because auth may first fetch a token from another one.
        chain = RedirectChain(self._onbudget, policy, stream, follows, origin(request.url))
        timeouts = request.extensions.get("timeout")
        timeouts = self.timeout.as_dict() if timeouts is None else timeouts
        if limits := [each for each in timeouts.values() if each is not DEFAULT_TIMEOUT]:
            read = timeouts.get("read")
            longest = max(math.inf if each is None else each for each in limits)
            chain.fit_timeouts(longest, None if read is DEFAULT_TIMEOUT else read)
        auth = options.get("auth", httpx2.USE_CLIENT_DEFAULT)
        if (auth := self.auth if auth is httpx2.USE_CLIENT_DEFAULT else auth) is not None:
            chain.auth = RenewableAuth.around(auth)
            options["auth"] = chain.auth or auth
        for pool in self._users_pools:
            if pool.onbudget_process != os.getpid():  # Its connections are the parent process's.
                pool._connections, pool._requests, pool.onbudget_process = [], [], os.getpid()
        return chain


def _from_limits(limits: httpx2.Limits) -> Pool:
    """The pool that httpx2's `limits=` asks for. There, `None` means no limit."""
    unlimited, idle = 2**31, limits.max_keepalive_connections
    return Pool(
        max_idle=unlimited if idle is None else idle,
        max_idle_per_host=unlimited if idle is None else idle,
        idle_timeout=math.inf if limits.keepalive_expiry is None else limits.keepalive_expiry,
        max_open=limits.max_connections,
        max_per_host=limits.max_connections or unlimited,
    )


class AsyncClient(_Common, AsyncBase):
    """`httpx2.AsyncClient`, with every call kept inside a policy and the current deadline.

    Args:
        policy: The policy of each call. Every request method takes one too.
        pool: How connections are kept.
        attempt_log: A file to which each call's attempts are written, for `onbudget plan`.
        on_attempt: Gets an `Attempt` each time that one ends.
        retry_if: Gets a response that would be returned, and returns `True` to ask for a retry.
        options: httpx2's own.
    """

    def __init__(self, **options: Unpack[AsyncOptions]) -> None:
        super().__init__(**options)

    async def send(
        self,
        request: httpx2.Request,
        *,
        stream: bool = False,
        policy: Policy | None = None,
        **options: Unpack[SendOptions],
    ) -> httpx2.Response:
        token = _chain.set(self._start_chain(request, policy, stream, options))
        try:
            return await super().send(request, stream=stream, **options)
        finally:
            _chain.reset(token)

    async def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        timers = loop_timers()
        exchange = AsyncExchange(self, _chain.get(), timers.clock, request)
        return await run_async(exchange.call, exchange, timers)

    async def aclose(self) -> None:
        await super().aclose()
        await self._onbudget.aclose()

    async def __aexit__(self, *error: Any) -> None:
        await super().__aexit__(*error)
        await self._onbudget.aclose()


class Client(_Common, SyncBase):
    """`httpx2.Client`, with the arguments and the rules of `AsyncClient`. It cannot hedge."""

    def __init__(self, **options: Unpack[SyncOptions]) -> None:
        super().__init__(**options)
        refuse_hedge(self.policy)
        self._onbudget.hooks.refuse_async()

    def send(
        self,
        request: httpx2.Request,
        *,
        stream: bool = False,
        policy: Policy | None = None,
        **options: Unpack[SendOptions],
    ) -> httpx2.Response:
        chain = self._start_chain(request, policy, stream, options)
        refuse_hedge(chain.policy)
        token = _chain.set(chain)
        try:
            return super().send(request, stream=stream, **options)
        finally:
            _chain.reset(token)

    def _send_single_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = SyncExchange(self, _chain.get(), time.monotonic, request)
        return run_sync(exchange.call, exchange)

    def close(self) -> None:
        super().close()
        self._onbudget.close()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._onbudget.close()


def _add_policy_argument(owner: Any, name: str, *, awaited: bool) -> None:
    """Override one of httpx2's methods. As in any subclass, the original is looked up at each
    call, so `mock.patch` reaches it, and only while the patch lasts."""

    def call(client: Any, /, *args: Any, policy: Policy | None = None, **options: Any) -> Any:
        if policy is not None:
            extensions = options.get("extensions") or {}
            options["extensions"] = {**extensions, _POLICY: check_policy(policy)}
        return getattr(super(owner, client), name)(*args, **options)

    async def call_async(*args: Any, **options: Any) -> Any:
        return await call(*args, **options)

    wrapper: Any = call_async if awaited else call
    if (original := getattr(owner, name, None)) is None:
        return  # An older httpx2 does not have every method.
    if inspect.isfunction(original) and original.__module__.startswith("httpx2"):
        functools.update_wrapper(wrapper, original)
    setattr(owner, name, wrapper)


for _client in (AsyncClient, Client):
    for _name in ("request", "get", "head", "options", "query", "post", "put", "patch", "delete"):
        _add_policy_argument(_client, _name, awaited=_client is AsyncClient)
    for _name in ("build_request", "stream", "sse", "websocket"):
        _add_policy_argument(_client, _name, awaited=False)
