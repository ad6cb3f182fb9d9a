"""The adapter for aiohttp. It needs the extra `[aiohttp]`."""

import copy
import socket
import time
import warnings
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any

import aiohttp
from aiohttp.base_protocol import BaseProtocol

from onbudget.client.drivers import run_async
from onbudget.client.exchange import (
    Body,
    Caller,
    Exchange,
    Journey,
    LogPath,
    checked,
    enter,
    flight,
)
from onbudget.client.pool import keepalive_options
from onbudget.client.work import AsyncWork, OwnErrors
from onbudget.core.alarms import alarms, clock
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.policy import Policy, Pool, outlasting
from onbudget.core.wire import KEY_HEADER

__all__ = ["ClientSession"]

_RETIRES = "onbudget_retires"
_TRIM_AFTER = 0.05
_UNSENT = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_BROKEN = (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError, ConnectionError)

with warnings.catch_warnings():
    # aiohttp discourages subclasses, but a middleware cannot see that hops belong together.
    warnings.simplefilter("ignore", DeprecationWarning)

    class ClientSession(aiohttp.ClientSession):
        """`aiohttp.ClientSession`, with the arguments and the rules of `onbudget.AsyncClient`.

        Request methods also take `policy=`, and `stream=True` to have a response as soon as its
        headers arrive. Otherwise its body is read as part of the attempt.
        """

        def __init__(
            self,
            *args: Any,
            policy: Policy | None = None,
            pool: Pool | None = None,
            attempt_log: LogPath = None,
            **options: Any,
        ) -> None:
            self._caller = Caller(policy, attempt_log)
            if options.get("connector") is None:
                options["connector"] = _Connector(pool or Pool())
            super().__init__(*args, **{"timeout": aiohttp.ClientTimeout(), **options})
            # By itself, aiohttp would send a request again after a disconnect.
            self._retry_connection = False

        def _request(
            self, *args: Any, policy: Policy | None = None, stream: bool = False, **options: Any
        ) -> Coroutine[Any, Any, aiohttp.ClientResponse]:
            policy = self._caller.policy if policy is None else checked(policy)
            timeout = options.get("timeout", self._timeout)
            if not isinstance(timeout, aiohttp.ClientTimeout):
                timeout = aiohttp.ClientTimeout(
                    timeout if isinstance(timeout, int | float) else None
                )
            if written := max(
                timeout.total or 0, timeout.sock_read or 0, timeout.sock_connect or 0
            ):
                policy = outlasting(policy, written)
            follows = options.get("allow_redirects", True)
            journey = Journey(self._caller, policy, clock(), streamed=stream, follows=follows)
            theirs = options.get("middlewares")
            theirs = self._middlewares if theirs is None else theirs
            options["middlewares"] = (*(theirs or ()), partial(_hop, journey))
            return super()._request(*args, **options)

        async def close(self) -> None:
            await super().close()
            await self._caller.aclose()


def _hop(
    journey: Journey, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
) -> Awaitable[aiohttp.ClientResponse]:
    exchange = _Exchange(journey, request, handler)
    return run_async(exchange.call, exchange, alarms())


class _Exchange(Exchange[aiohttp.ClientResponse], AsyncWork[aiohttp.ClientResponse]):
    __slots__ = ("_handler", "_request")
    errors = OwnErrors.of(
        aiohttp.SocketTimeoutError,
        aiohttp.ConnectionTimeoutError,
        aiohttp.ConnectionTimeoutError,
        aiohttp.ClientConnectionError,
    )

    def __init__(
        self, journey: Journey, request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> None:
        self._request, self._handler = request, handler
        url, key = request.url, bool(request.headers.get(KEY_HEADER))
        origin = url.scheme, url.host_port_subcomponent or ""
        super().__init__(journey, request.method, origin, url.raw_path, key, _kind(request.body))

    async def send(self, attempt: Attempt) -> aiohttp.ClientResponse:
        request = self._request
        if self.call.policy.hedge:
            request = copy.copy(request)
            request.headers = request.headers.copy()
        self.stamp(request.headers, attempt)
        if request.body:
            request.write_bytes = partial(_upload, request, attempt)  # type: ignore[method-assign]
        token = flight.set((self.call, attempt))
        try:
            response = await self._handler(request)
        finally:
            flight.reset(token)
            vars(request).pop("write_bytes", None)
        whole = response.content.is_eof() and response.content.exception() is None
        if not (whole or _is_endless(response)) and self.journey.reads_body(response.status):
            await self._read(response, attempt)
        return response

    async def _read(self, response: aiohttp.ClientResponse, attempt: Attempt) -> None:
        """Wait for the whole body, and leave it where the user expects to find it."""
        attempt.enter("body")
        try:
            body = await response.content.read()
        except BaseException:
            response.close()
            raise
        loop = alarms().loop
        response.content = aiohttp.StreamReader(BaseProtocol(loop), len(body) + 2**16, loop=loop)
        response.content.feed_data(body)
        response.content.feed_eof()

    async def discard(self, result: aiohttp.ClientResponse) -> None:
        result.close()

    def url(self) -> str:
        return str(self._request.url)

    def head(self, response: aiohttp.ClientResponse) -> tuple[int, Callable[[str], str | None]]:
        return response.status, response.headers.get

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, _BROKEN) or isinstance(error, aiohttp.ServerFingerprintMismatch):
            return None
        return Failure(
            type(error).__name__,
            sent=not isinstance(error, _UNSENT),
            timed_out=isinstance(error, TimeoutError),
        )


async def _upload(request: aiohttp.ClientRequest, attempt: Attempt, *args: Any) -> None:
    """Keeps the wait for the response's headers from starting before the body is out."""
    attempt.enter("send")
    await type(request).write_bytes(request, *args)
    if attempt.phase == "send":
        attempt.enter("headers")


def _is_endless(response: aiohttp.ClientResponse) -> bool:
    return response.status == 101 or response.content_type == "text/event-stream"


def _kind(body: Any) -> Body:
    if not body or isinstance(body, aiohttp.BytesPayload):
        return "bytes"
    return "once" if body.size is None or body.consumed else "seekable"


class _Connector(aiohttp.TCPConnector):
    """Applies the pool's settings, and says how far an attempt has got."""

    def __init__(self, limits: Pool) -> None:
        options = keepalive_options(limits)
        self._limits = limits
        self._trimming = False

        def open_socket(address: Any) -> socket.socket:
            sock = socket.socket(*address[:3])
            for option in options:
                sock.setsockopt(*option)
            return sock

        super().__init__(
            limit=limits.max_open or 0,
            limit_per_host=limits.max_per_host,
            keepalive_timeout=limits.idle_timeout,
            socket_factory=open_socket,
        )

    async def _wait_for_available_connection(self, *args: Any) -> None:
        enter("pool")
        await super()._wait_for_available_connection(*args)
        enter("headers")

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        in_flight = flight.get()
        if in_flight and timeout.sock_connect is None:
            policy = in_flight[0].policy  # aiohttp has one limit for connecting and for TLS.
            seconds = policy.connect_timeout + (policy.tls_timeout if req.is_ssl() else 0)
            timeout = aiohttp.ClientTimeout(sock_connect=seconds)
        enter("connect")
        protocol = await super()._create_connection(req, traces, timeout)
        enter("headers")
        vars(protocol)[_RETIRES] = time.monotonic() + self._limits.max_age
        return protocol

    def _release(self, key: Any, protocol: Any, *, should_close: bool = False) -> None:
        old = time.monotonic() >= getattr(protocol, _RETIRES, 0.0)
        super()._release(key, protocol, should_close=should_close or old)
        if not self._trimming:
            # Not at once: aiohttp releases a whole batch before any of its tasks asks again.
            self._trimming = True
            self._loop.call_later(_TRIM_AFTER, self._trim)

    def _trim(self) -> None:
        self._trimming, room = False, self._limits.max_idle
        for key, idle in list(self._conns.items()):
            while len(idle) > min(room, self._limits.max_idle_per_host):
                idle.popleft()[0].close()
            room -= len(idle)
            if not idle:
                del self._conns[key]
