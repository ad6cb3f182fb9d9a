"""One attempt through aiohttp, and what its errors mean."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import aiohttp
from aiohttp import ClientHandlerType, ClientMiddlewareType, ClientRequest, ClientResponse
from aiohttp.base_protocol import BaseProtocol

from onbudget.client.current import current_attempt, try_set_aside
from onbudget.client.exchange import Body, Exchange
from onbudget.client.redirects import RedirectChain
from onbudget.deadlines.timers import Clock, loop_timers
from onbudget.http.semantics import KEY_HEADER
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.operation import AsyncOperation, ErrorClasses

_UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)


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
        whole = response.content.is_eof() and response.content.exception() is None
        if not (whole or _is_endless(response)) and self.chain.reads_body(response.status):
            await _read(response, attempt)
        return response

    async def discard(self, result: ClientResponse) -> None:
        result.close()

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, _BROKEN) or isinstance(error, aiohttp.ServerFingerprintMismatch):
            return None
        sent, timed_out = not isinstance(error, _UNSENT), isinstance(error, TimeoutError)
        return Failure(type(error).__name__, sent=sent, timed_out=timed_out)


class MiddlewareExchange(AiohttpExchange):
    """Runs the user's middlewares inside each attempt, because that is how aiohttp signs."""

    def __init__(self, middlewares: Sequence[ClientMiddlewareType], *args: Any) -> None:
        super().__init__(*args)
        self._middlewares = middlewares
        self._outcomes: dict[AttemptState, ClientResponse | Exception] = {}
        self._first_headers: Any = None
        """The first attempt's headers, if they held a key after the middlewares."""

    async def send(self, attempt: AttemptState, _: object = None) -> ClientResponse:
        request = _duplicate(self.request)
        if self._first_headers is not None:
            request.headers[KEY_HEADER] = self._first_headers[KEY_HEADER]
        handler: ClientHandlerType = partial(self._after_middlewares, attempt)
        for middleware in reversed(self._middlewares):
            handler = partial(_through, middleware, handler)
        try:
            return await handler(request)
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


def _through(
    middleware: ClientMiddlewareType, handler: ClientHandlerType, request: ClientRequest
) -> Any:
    return middleware(request, handler)


async def _read(response: ClientResponse, attempt: AttemptState) -> None:
    """Wait for the whole body, and leave it where the user expects to find it."""
    attempt.enter("body")
    try:
        body = await response.content.read()
    except BaseException:
        response.close()
        raise
    loop = loop_timers().loop
    response.content = aiohttp.StreamReader(BaseProtocol(loop), len(body) + 2**16, loop=loop)
    response.content.feed_data(body)
    response.content.feed_eof()


async def _upload(request: ClientRequest, attempt: AttemptState, *args: Any) -> None:
    """Send the body. The header timeout starts only once it has been sent."""
    attempt.enter("send")
    await type(request).write_bytes(request, *args)
    if attempt.phase == "send":
        attempt.enter("headers")


def _is_endless(response: ClientResponse) -> bool:
    return response.status == 101 or response.content_type == "text/event-stream"


def _body_kind(body: Any) -> Body:
    if not body or isinstance(body, aiohttp.BytesPayload):
        return "bytes"
    return "once" if body.size is None or body.consumed else "seekable"
