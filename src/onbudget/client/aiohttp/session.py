"""An aiohttp session whose requests follow a policy."""

from __future__ import annotations

import asyncio
import math
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientTimeout

from onbudget.client.aiohttp.connector import Connector, adopt
from onbudget.client.aiohttp.exchange import AiohttpExchange, MiddlewareExchange
from onbudget.client.aiohttp.private import check, check_session
from onbudget.client.exchange import RedirectChain
from onbudget.client.pool_settings import Pool
from onbudget.client.state import ClientState, LogPath, check_policy
from onbudget.deadlines.timers import loop_timers
from onbudget.retries.hooks import Hooks, OnAttempt
from onbudget.retries.policy import Policy
from onbudget.retries.runners import run_async
from onbudget.telemetry.instrumentations import is_replaced, not_suppressing, suppressing

if TYPE_CHECKING:
    from aiohttp.client import _RequestContextManager, _RequestOptions
    from aiohttp.typedefs import LooseCookies, LooseHeaders, StrOrURL

    class _Options(_RequestOptions, total=False):
        policy: Policy | None
        stream: bool

    class _SessionOptions(TypedDict, total=False):
        auth: aiohttp.BasicAuth | None
        auto_decompress: bool
        conn_timeout: float | None
        connector: aiohttp.BaseConnector | None
        connector_owner: bool
        cookie_jar: aiohttp.abc.AbstractCookieJar | None
        cookies: LooseCookies | None
        fallback_charset_resolver: Callable[[ClientResponse, bytes], str]
        headers: LooseHeaders | None
        json_serialize: Callable[[Any], str]
        json_serialize_bytes: Callable[[Any], bytes] | None
        loop: asyncio.AbstractEventLoop | None
        max_field_size: int
        max_headers: int
        max_line_size: int
        middlewares: Sequence[aiohttp.ClientMiddlewareType]
        proxy: StrOrURL | None
        proxy_auth: aiohttp.BasicAuth | None
        raise_for_status: bool | Callable[[ClientResponse], Awaitable[None]]
        read_bufsize: int
        read_timeout: float
        request_class: type[ClientRequest]
        requote_redirect_url: bool
        response_class: type[ClientResponse]
        skip_auto_headers: Iterable[str] | None
        ssl_shutdown_timeout: float | None
        timeout: ClientTimeout | None
        trace_configs: list[aiohttp.TraceConfig] | None
        trust_env: bool
        version: aiohttp.HttpVersion
        ws_response_class: type[aiohttp.ClientWebSocketResponse]


check()

_NO_TIMEOUT = ClientTimeout()
"""The session's timeout if the user gives none. It leaves all limits to the policy."""

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)  # aiohttp discourages subclasses.

    # From its own module, so that a test's mock of `aiohttp.ClientSession` cannot become our base.
    class ClientSession(aiohttp.client.ClientSession):
        """`aiohttp.ClientSession`, with the arguments and the rules of `onbudget.AsyncClient`.

        Request methods also take `policy=`, and `stream=True` to have a response as soon as its
        headers arrive. Otherwise its body is read as part of the attempt.
        """

        def __init__(
            self,
            base_url: StrOrURL | None = None,
            *,
            policy: Policy | None = None,
            pool: Pool | None = None,
            attempt_log: LogPath = None,
            on_attempt: OnAttempt | None = None,
            retry_if: Callable[[ClientResponse], bool | Awaitable[bool]] | None = None,
            **options: Unpack[_SessionOptions],
        ) -> None:
            self._onbudget = ClientState(policy, attempt_log, Hooks(on_attempt, retry_if))
            options["connector"] = connector = options.get("connector") or Connector(pool or Pool())
            adopt(connector)
            options.setdefault("timeout", _NO_TIMEOUT)
            super().__init__(base_url, **options)
            check_session(self)
            self._retry_connection = False
            self._users_middlewares = options.get("middlewares") or ()
            self._has_timeout = self.timeout is not _NO_TIMEOUT

        if TYPE_CHECKING:

            async def __aenter__(self) -> Self: ...
            def request(
                self, method: str, url: StrOrURL, **options: Unpack[_Options]
            ) -> _RequestContextManager: ...
            def get(self, url: StrOrURL, **options: Unpack[_Options]) -> _RequestContextManager: ...

            options = head = post = put = patch = delete = get

        def _request(
            self, method: str, str_or_url: StrOrURL, **options: Any
        ) -> Coroutine[Any, Any, ClientResponse]:
            client, policy = self._onbudget, options.pop("policy", None)
            policy = client.policy if policy is None else check_policy(policy)
            stream, theirs = options.pop("stream", False), options.get("middlewares")
            chain = _Chain(client, policy, stream, options.get("allow_redirects", True))
            chain.auth = self._users_middlewares if theirs is None else theirs
            if policy.watches_streams:
                asked = options.get("auto_decompress")
                chain.decompresses = self.auto_decompress if asked is None else asked
            if self._has_timeout or "timeout" in options:
                chain.fit(options, self.timeout)
            if is_replaced(AiohttpExchange.instrumentation):
                options["middlewares"] = (partial(_within, not_suppressing, chain.call),)
                return _within(suppressing, super()._request, method, str_or_url, **options)
            options["middlewares"] = (chain.call,)
            return super()._request(method, str_or_url, **options)

        async def close(self) -> None:
            await super().close()
            await self._onbudget.aclose()


class _Chain(RedirectChain):
    """Its `auth` is the user's middlewares."""

    def call(self, request: ClientRequest, handler: ClientHandlerType) -> Awaitable[ClientResponse]:
        """Our middleware. aiohttp runs it once for each request of the chain."""
        timers, kind = loop_timers(), MiddlewareExchange if self.auth else AiohttpExchange
        exchange = kind(self, timers.clock, request, handler)
        return run_async(exchange.call, exchange, timers)

    def fit(self, options: dict[str, Any], default: ClientTimeout) -> None:
        """Fit the policy to the user's `timeout`, and the `timeout` in `options` to that."""
        timeout = options.get("timeout", default)
        if timeout is None or isinstance(timeout, int | float):
            timeout = ClientTimeout(timeout)
        elif not isinstance(timeout, ClientTimeout):  # Such as aiohttp's own sentinel.
            timeout = default
        if timeout is not _NO_TIMEOUT:
            # To aiohttp, 0 also means no limit.
            waits = [each for each in (timeout.total, timeout.sock_read) if each] or [math.inf]
            self.fit_timeouts(max(*waits, timeout.sock_connect or 0), min(waits))
        if (total := timeout.total) and 0 < total <= self.policy.call_limit:
            # aiohttp's `total` cancels the task, which tells us nothing about the dependency. So
            # our own total ends the call first. aiohttp's still limits a body that is streamed.
            self.policy = _with_total(self.policy, total)
            others = timeout.connect, timeout.sock_read, timeout.sock_connect
            options["timeout"] = ClientTimeout(total + 0.25, *others, timeout.ceil_threshold)


@lru_cache(maxsize=128)
def _with_total(policy: Policy, total: float) -> Policy:
    return replace(policy, total=total)


async def _within(
    block: Callable[[], AbstractContextManager[None]],
    send: Callable[..., Awaitable[ClientResponse]],
    *args: Any,
    **options: Any,
) -> ClientResponse:
    with block():
        return await send(*args, **options)
