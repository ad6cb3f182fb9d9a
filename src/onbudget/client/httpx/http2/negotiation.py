"""A connection that may turn out to speak HTTP/2.

httpcore2 opens it, so proxies and TLS options apply. Its `trace` extension tells us when the socket
is ready. If the protocol is HTTP/2 we take the socket over, and otherwise httpcore2 goes on.
"""

import asyncio
import copy
import weakref
from typing import Any

import httpcore2

from onbudget.client.current import enter
from onbudget.client.httpx.http2.connections import AsyncConnection, SyncConnection


class _Http2Chosen(Exception):
    """Carries the socket out of httpcore2."""


class _Negotiation:
    _http2: AsyncConnection | SyncConnection | None = None

    def __init__(self, opener: Any, *, cleartext: bool) -> None:
        """`cleartext` means that the user knows that the server speaks HTTP/2 without TLS."""
        self._opener, self._cleartext = opener, cleartext
        self._begun = self._http1 = False

    def is_idle(self) -> bool:
        return not self._http2.streams if self._http2 else self._opener.is_idle()

    def is_available(self) -> bool:
        return self._http2.available if self._http2 else self._opener.is_available()

    def _begin(self, request: httpcore2.Request, trace: object) -> httpcore2.Request:
        self._begun, traced = True, copy.copy(request)
        traced.extensions = {**request.extensions, "trace": trace}
        return traced

    def _observe(self, event: str, info: dict[str, Any]) -> None:
        if self._cleartext and event == "connection.connect_tcp.complete":
            raise _Http2Chosen(info["return_value"])
        if event.endswith(".start_tls.complete"):
            tls = info["return_value"].get_extra_info("ssl_object")
            if tls is not None and tls.selected_alpn_protocol() == "h2":
                raise _Http2Chosen(info["return_value"])
        elif event.endswith(".send_request_headers.started"):
            self._http1 = info["request"].method != b"CONNECT"  # CONNECT goes to a proxy.


class AsyncNegotiation(_Negotiation):
    """The first request opens the connection. The others wait to see if they can share it."""

    _http2: AsyncConnection | None
    _opener: httpcore2.AsyncConnectionInterface

    def __init__(self, opener: Any, *, cleartext: bool) -> None:
        super().__init__(opener, cleartext=cleartext)
        self._negotiated = asyncio.Event()
        self._failure: Exception | None = None

    def max_streams(self) -> int | None:
        if self._http2 is not None:
            return self._http2.max_streams
        return 1 if self._http1 else None

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        if not self._begun:
            return await self._open(request)
        if not self._negotiated.is_set():
            enter("connect")
            await self._negotiated.wait()
            enter("headers")
            if self._failure is not None:
                raise type(self._failure)(*self._failure.args) from self._failure
            if self._http2 is None:
                raise httpcore2.ConnectionNotAvailable
        return await (self._http2 or self._opener).handle_async_request(request)

    async def _open(self, request: httpcore2.Request) -> httpcore2.Response:
        async def trace(event: str, info: dict[str, Any]) -> None:
            if users_trace := request.extensions.get("trace"):
                await users_trace(event, info)
            self._observe(event, info)
            if self._http1:
                self._negotiated.set()

        try:
            return await self._opener.handle_async_request(self._begin(request, trace))
        except _Http2Chosen as taken:
            self._http2 = AsyncConnection(taken.args[0], self._negotiated)
            weakref.finalize(self, self._http2.abandon)
        except (httpcore2.ConnectError, httpcore2.ConnectTimeout, httpcore2.ProxyError) as error:
            self._failure = error
            raise
        finally:
            if self._http2 is None:
                self._negotiated.set()
        return await self._http2.handle_async_request(request)

    async def aclose(self) -> None:
        await (self._http2 or self._opener).aclose()


class SyncNegotiation(_Negotiation):
    _http2: SyncConnection | None
    _opener: httpcore2.ConnectionInterface

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        def trace(event: str, info: dict[str, Any]) -> None:
            if users_trace := request.extensions.get("trace"):
                users_trace(event, info)
            self._observe(event, info)

        if not self._begun:
            try:
                return self._opener.handle_request(self._begin(request, trace))
            except _Http2Chosen as taken:
                self._http2 = SyncConnection(taken.args[0])
        return (self._http2 or self._opener).handle_request(request)

    def close(self) -> None:
        (self._http2 or self._opener).close()
