"""One attempt through httpx2, and what its errors mean."""

from collections.abc import Iterator
from contextlib import aclosing, closing
from math import inf
from typing import Any

import httpx2
from httpx2._client import AsyncClient, Client
from httpx2._transports.default import HTTPTransport

from onbudget.client.blocking import capped_timeout
from onbudget.client.current import current_attempt
from onbudget.client.exchange import Exchange, RedirectChain
from onbudget.client.httpx import bodies, streams
from onbudget.client.streams import StreamWatch
from onbudget.deadlines.timers import Clock
from onbudget.errors import Error
from onbudget.http.semantics import KEY_NAME
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.call import Call
from onbudget.retries.operation import AsyncOperation, ErrorClasses, SyncOperation
from onbudget.telemetry.instrumentations import is_replaced, suppressing

_UNSENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_BROKEN = (httpx2.NetworkError, httpx2.TimeoutException, httpx2.RemoteProtocolError, *_UNSENT)

DEFAULT_TIMEOUT = type("DefaultTimeout", (float,), {})(5.0)
"""httpx2's default timeout, which the policy replaces. It equals 5, because SDKs look for that
value before they pass a timeout of their own. `is` tells it from a 5 that the user wrote."""


def origin(url: httpx2.URL) -> tuple[str, str]:
    return url.scheme, url.netloc.decode("ascii")


class _Exchange(Exchange[httpx2.Response]):
    request: httpx2.Request
    errors = ErrorClasses.of(
        httpx2.ReadTimeout, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ConnectError
    )
    instrumentation = ("opentelemetry.instrumentation.httpx",)

    def __init__(
        self, client: Any, chain: RedirectChain, clock: Clock, request: httpx2.Request
    ) -> None:
        self._client, self.request = client, request
        self._upload: bodies.Upload | None = None  # The latest attempt's.
        url = request.url
        super().__init__(
            chain,
            clock,
            origin(url),
            url.raw_path.partition(b"?")[0].decode("ascii"),
            # `headers.get` is slower: it first finds the encoding of all the headers.
            any(value and name.lower() == KEY_NAME for name, value in request.headers.raw),
            bodies.classify(request.stream),
        )

    def _prepare(self, attempt: AttemptState, *, foreign: bool, blocking: bool) -> httpx2.Request:
        """The attempt's own copy, so that nothing of ours stays on the user's request. `foreign`
        means that we cannot reach the transport's sockets."""
        original, call = self.request, self.call
        request = bodies.duplicate(original)
        self.add_headers(request.headers, attempt)
        asked = original.extensions.get("timeout", {})
        timeouts = {phase: limit for phase, limit in asked.items() if limit is not DEFAULT_TIMEOUT}
        if timeouts.get("connect") is None and foreign:
            timeouts["connect"] = call.opening_timeout(attempt, call.policy.connect_timeout)
        request.extensions = {**original.extensions, "timeout": timeouts}
        if upload := bodies.Upload.of(request.stream, attempt, blocking=blocking):
            request.stream = self._upload = upload
        return request

    def _must_suppress(self, transport: object) -> bool:
        """An app that is called in this process would lose its server span to the suppression."""
        return is_replaced(self.instrumentation) and not isinstance(transport, httpx2.ASGITransport)

    def needs_renewal(self) -> bool:
        return self.chain.auth is not None and self.chain.auth.signed is self.request

    def _restore_timeouts(self, request: httpx2.Request) -> None:
        """The body that the user streams has httpx2's timeouts, and no limit of ours."""
        request.extensions["timeout"].clear()
        request.extensions["timeout"].update(self.request.extensions.get("timeout", {}))

    def _watch(
        self, request: httpx2.Request, response: httpx2.Response, *, foreign: bool = False
    ) -> StreamWatch | None:
        """Set the timeouts of a body that the user streams. `None` if it needs no watching.

        httpcore2 looks at its read timeout once, before the body's first byte. So httpx2's default
        is left out, because it would cut our longer limits, and the watch stands in for it.
        """
        timeouts, policy = request.extensions["timeout"], self.call.policy
        time_left = timeouts.get("read")
        self._restore_timeouts(request)
        if not policy.watches_streams or response.is_closed or response.status_code == 101:
            return None
        watch = StreamWatch(self, response.status_code, response.headers, httpx2.ReadTimeout)
        if (read := timeouts.get("read")) is DEFAULT_TIMEOUT:
            timeouts["read"] = None
            read = watch.read_limit = inf if policy.stall_timeout else DEFAULT_TIMEOUT
        if foreign:  # One timeout must do for both the first content and the rest.
            rest = min(read or inf, policy.stall_timeout or inf)
            longest = max(rest, (time_left or inf) if policy.first_chunk_timeout else 0)
            timeouts["read"] = None if longest == inf else longest
        return watch

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, _BROKEN):
            return None
        sent = not isinstance(error, _UNSENT) or bool(self._upload and self._upload.started)
        if isinstance(error, httpx2.RemoteProtocolError):
            from onbudget.client.httpx.sockets import NotProcessed

            sent = not isinstance(error.__cause__, NotProcessed)
        return Failure(
            type(error).__name__,
            sent=sent,
            timed_out=isinstance(error, httpx2.TimeoutException),
            unhealthy=not isinstance(error, httpx2.PoolTimeout),
        )

    def limit_error(self, call: Call) -> Error:
        error = super().limit_error(call)
        error.request = self.request  # type: ignore[attr-defined]
        return error


class AsyncExchange(_Exchange, AsyncOperation[httpx2.Response]):
    async def send(self, attempt: AttemptState) -> httpx2.Response:
        transport = self._client._transport_for_url(self.request.url)
        foreign = transport not in self._client._own_transports
        request = self._prepare(attempt, foreign=foreign, blocking=False)
        token = current_attempt.set((self.call, attempt))
        try:
            with suppressing(self._must_suppress(transport)):
                response = await AsyncClient._send_single_request(self._client, request)
        finally:
            current_attempt.reset(token)
        if self.chain.reads_body(response.status_code):
            attempt.enter("body")
            async with aclosing(response):
                await response.aread()
        elif watch := self._watch(request, response):
            response.stream = stream = streams.AsyncStream(response.stream, watch)
            try:
                await stream.read_first(attempt)
            except BaseException:
                await response.aclose()
                raise
        return response

    async def discard(self, result: httpx2.Response) -> None:
        await result.aclose()

    async def renew(self) -> None:
        self.request = await self.chain.auth.asign_again(self._client, self.request)


class SyncExchange(_Exchange, SyncOperation[httpx2.Response]):
    def send(self, attempt: AttemptState) -> httpx2.Response:
        transport = self._client._transport_for_url(self.request.url)
        foreign = not isinstance(transport, HTTPTransport)
        request = self._prepare(attempt, foreign=foreign, blocking=True)
        timeouts = request.extensions["timeout"]
        token = current_attempt.set((self.call, attempt))
        try:
            if foreign:  # We cannot reach its sockets, so it gets the time left as its timeout.
                for phase in ("connect", "read", "write", "pool"):
                    timeouts[phase] = capped_timeout(timeouts.get(phase), httpx2.ReadTimeout)
            with suppressing(self._must_suppress(transport)):
                response = Client._send_single_request(self._client, request)
            if not self.chain.reads_body(response.status_code):
                if watch := self._watch(request, response, foreign=foreign):
                    response.stream = stream = streams.SyncStream(response.stream, watch)
                    try:
                        stream.read_first(attempt)
                    except BaseException:
                        response.close()
                        raise
                return response
            attempt.enter("body")
            if foreign:
                response.stream = DeadlineStream(response.stream)
            with closing(response):
                response.read()
            return response
        finally:
            current_attempt.reset(token)

    def discard(self, result: httpx2.Response) -> None:
        result.close()

    def renew(self) -> None:
        self.request = self.chain.auth.sign_again(self._client, self.request)


class DeadlineStream(httpx2.SyncByteStream):
    """Checks the deadline between the chunks of a body."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._stream:
            yield chunk
            capped_timeout(None, httpx2.ReadTimeout)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def close(self) -> None:
        self._stream.close()
