"""One attempt through aiohttp, and what its errors mean."""

import asyncio
import copy
from functools import partial
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientRequest, ClientResponse
from aiohttp.base_protocol import BaseProtocol
from aiohttp.client_middlewares import build_client_middlewares

from onbudget.client.aiohttp.streams import WatchedBody
from onbudget.client.current import current_attempt, try_set_aside
from onbudget.client.exchange import Body, Exchange, RedirectChain
from onbudget.client.streams import StreamWatch
from onbudget.deadlines.timers import Clock
from onbudget.http.event_streams import EVENT_STREAM
from onbudget.http.semantics import KEY_HEADER
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.operation import AsyncOperation, ErrorClasses

_UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)


class _WholeBody(aiohttp.StreamReader):
    """A body that has arrived in full. aiohttp would look for more, and run the parser again."""

    __slots__ = ()

    async def read(self, n: int = -1) -> bytes:
        if n >= 0 or self._buffer_offset or self._exception is not None:
            return await super().read(n)
        body, self._size = b"".join(self._buffer), 0
        self._buffer.clear()
        return body


class AiohttpExchange(Exchange[ClientResponse], AsyncOperation[ClientResponse]):
    request: ClientRequest
    status_attribute = "status"
    errors = ErrorClasses.of(
        aiohttp.SocketTimeoutError,
        aiohttp.ConnectionTimeoutError,
        aiohttp.ConnectionTimeoutError,
        aiohttp.ClientConnectionError,
    )
    instrumentation = ("opentelemetry.instrumentation.aiohttp_client",)

    def __init__(
        self, chain: RedirectChain, clock: Clock, request: ClientRequest, handler: ClientHandlerType
    ) -> None:
        self.request, self._handler = request, handler
        url, body = request.url, request.body
        origin = url.scheme, url.host_port_subcomponent or ""
        has_key = bool(request.headers.get(KEY_HEADER))
        kind = _body_kind(body) if body else "bytes"
        super().__init__(chain, clock, origin, url.raw_path, has_key, kind)

    async def send(
        self, attempt: AttemptState, request: ClientRequest | None = None
    ) -> ClientResponse:
        if request is None:
            request = _duplicate(self.request) if self.call.policy.hedge else self.request
        self.add_headers(request.headers, attempt)
        if uploads := bool(request.body):
            request.write_bytes = partial(_upload, request, attempt)  # type: ignore[method-assign]
        token = current_attempt.set((self.call, attempt))
        try:
            response = await self._handler(request)
            if response.status >= 500 and attempt.connection and try_set_aside(response.status):
                attempt.connection.set_aside = True
        finally:
            current_attempt.reset(token)
            if uploads:
                del request.write_bytes
        content = response.content
        if content.is_eof() and content.exception() is None:
            if type(content) is aiohttp.StreamReader:  # All empty bodies share another reader.
                content.__class__ = _WholeBody
        elif response.status == 101:
            pass  # It is no longer HTTP, and has no end.
        elif self.chain.reads_body(response.status) and response.content_type != EVENT_STREAM:
            await _read(response, attempt)
        elif self.call.policy.watches_streams:
            await self._watch(response, attempt)
        return response

    async def _watch(self, response: ClientResponse, attempt: AttemptState) -> None:
        timed_out, decoded = aiohttp.SocketTimeoutError, self.chain.decompresses
        watch = StreamWatch(self, response.status, response.headers, timed_out, decoded=decoded)
        response.content = body = WatchedBody(response, watch)
        try:
            await body.read_first(attempt)
        except BaseException:
            response.close()
            raise

    async def discard(self, result: ClientResponse) -> None:
        result.close()

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, _BROKEN) or isinstance(error, aiohttp.ServerFingerprintMismatch):
            return None
        sent, timed_out = not isinstance(error, _UNSENT), isinstance(error, TimeoutError)
        return Failure(type(error).__name__, sent=sent, timed_out=timed_out)


class MiddlewareExchange(AiohttpExchange):
    """Runs the user's middlewares inside each attempt, because that is how aiohttp signs."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._outcomes: dict[AttemptState, ClientResponse | Exception] = {}
        self._first_headers: Any = None
        """The first attempt's headers, if they held a key after the middlewares."""

    async def send(self, attempt: AttemptState, _: object = None) -> ClientResponse:
        request = _duplicate(self.request)
        if self._first_headers is not None:
            request.headers[KEY_HEADER] = self._first_headers[KEY_HEADER]
        handler = partial(self._after_middlewares, attempt)
        try:
            return await build_client_middlewares(handler, self.chain.auth)(request)
        finally:
            if attempt.inner is not None:  # A middleware's own POST, as for a token, may repeat.
                attempt.inner.writes = 0

    async def _after_middlewares(
        self, attempt: AttemptState, request: ClientRequest
    ) -> ClientResponse:
        key, first = request.headers.get(KEY_HEADER), self._first_headers
        if key and attempt.number == 1:
            self.adopt_key(key)
            self._first_headers = request.headers.copy()
        elif first is not None and key != first[KEY_HEADER]:
            request.headers = first.copy()  # The new signature may cover the new key.
        if request.body is not self.request.body and _body_kind(self.request.body) != "bytes":
            self.call.repeat = "never"  # A middleware has replaced the body, and so closed it.
        attempt.enter("headers")
        try:
            self._outcomes[attempt] = response = await super().send(attempt, request)
        except Exception as error:
            self._outcomes[attempt] = error
            raise
        return response

    def classify_error(self, error: Exception, attempt: AttemptState) -> Failure | None:
        # A middleware may raise an error of its own for a 503, or in place of aiohttp's.
        outcome = self._outcomes.get(attempt, error)
        if isinstance(outcome, Exception):
            return super().classify_error(outcome, attempt)
        outcome.close()
        return self.classify_result(outcome, attempt)


def _duplicate(request: ClientRequest) -> ClientRequest:
    request = copy.copy(request)
    request.headers = request.headers.copy()
    return request


async def _read(response: ClientResponse, attempt: AttemptState) -> None:
    """Wait for the whole body, and leave it where the user expects to find it."""
    attempt.enter("body")
    try:
        body = await response.content.read()
    except BaseException:
        response.close()
        raise
    response.content = _WholeBody(BaseProtocol(asyncio.get_running_loop()), len(body) + 2**16)
    response.content.feed_data(body)
    response.content.feed_eof()


async def _upload(request: ClientRequest, attempt: AttemptState, *args: Any) -> None:
    """Send the body. The header timeout starts only once it has been sent."""
    attempt.enter("send")
    await type(request).write_bytes(request, *args)
    if attempt.phase == "send":
        attempt.enter("headers")


def _body_kind(body: Any) -> Body:
    if not body or isinstance(body, aiohttp.BytesPayload):
        return "bytes"
    return "once" if body.size is None or body.consumed else "seekable"
