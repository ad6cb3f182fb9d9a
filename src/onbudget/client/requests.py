"""The adapter for requests. It needs the extra `[requests]`."""

import functools
import http.client
import io
import socket
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from onbudget.client import blocking
from onbudget.client.drivers import refuse_hedge, run_sync
from onbudget.client.exchange import (
    Body,
    Caller,
    Exchange,
    Journey,
    LogPath,
    caused_by,
    checked,
    enter,
    flight,
    seekable,
)
from onbudget.client.pool import keepalive_options
from onbudget.client.work import OwnErrors, SyncWork
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.call import Call
from onbudget.core.errors import Error
from onbudget.core.policy import Policy, Pool, outlasting
from onbudget.core.wire import KEY_HEADER

__all__ = ["Session"]

_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)

# requests calls `send` again for each hop of a redirect, and tells it nothing of the first.
_journey: ContextVar[Journey | None] = ContextVar("onbudget.journey", default=None)


class Session(requests.Session):
    """`requests.Session`, with the arguments and the rules of `onbudget.Client`."""

    def __init__(
        self, *, policy: Policy | None = None, pool: Pool | None = None, attempt_log: LogPath = None
    ) -> None:
        super().__init__()
        self._caller = Caller(policy, attempt_log)
        refuse_hedge(self._caller.policy)
        for prefix in ("https://", "http://"):
            self.mount(prefix, _Adapter(pool or Pool()))

    def request(
        self, *args: Any, policy: Policy | None = None, **options: Any
    ) -> requests.Response:
        token = _journey.set(self._set_out(policy, options))
        try:
            return super().request(*args, **options)
        finally:
            _journey.reset(token)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        journey = _journey.get()
        if journey is None or journey.caller is not self._caller:
            journey = self._set_out(None, options)
        token = _journey.set(journey)
        try:
            return super().send(request, **options)
        finally:
            _journey.reset(token)

    def _set_out(self, policy: Policy | None, options: dict[str, Any]) -> Journey:
        policy = self._caller.policy if policy is None else checked(policy)
        refuse_hedge(policy)
        if written := [limit for limit in _pair(options.get("timeout")) if limit]:
            policy = outlasting(policy, max(written))
        streamed = self.stream if options.get("stream") is None else options["stream"]
        # requests reads the body of a redirect even when it does not follow it.
        return Journey(self._caller, policy, time.monotonic, streamed=streamed, follows=True)

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter, journey = super().get_adapter(url), _journey.get()
        return adapter if journey is None else _Governed(adapter, journey)

    def close(self) -> None:
        super().close()
        self._caller.close()


def _pair(timeout: Any) -> tuple[float | None, float | None]:
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout, timeout.read_timeout
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    return (
        connect if isinstance(connect, int | float) else None,
        read if isinstance(read, int | float) else None,
    )


class _Governed(BaseAdapter):
    """Puts the rules round whichever adapter is mounted."""

    def __init__(self, adapter: BaseAdapter, journey: Journey) -> None:
        self._adapter, self._journey = adapter, journey

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        exchange = _Exchange(self._journey, request, self._adapter, options)
        return run_sync(exchange.call, exchange)


class _Exchange(Exchange[requests.Response], SyncWork[requests.Response]):
    __slots__ = ("_adapter", "_options", "_request", "_start", "_timeout")
    errors = OwnErrors.of(
        requests.ReadTimeout, requests.ConnectTimeout, requests.Timeout, requests.ConnectionError
    )

    def __init__(
        self, journey: Journey, request: Any, adapter: BaseAdapter, options: dict[str, Any]
    ) -> None:
        self._request, self._adapter, self._options = request, adapter, options
        self._timeout = _pair(options.get("timeout"))
        self._start = request.body.tell() if seekable(request.body) else None
        kind: Body = "once" if self._start is None else "seekable"
        if isinstance(request.body, bytes | str | None):
            kind = "bytes"
        url = urlsplit(request.url)
        origin = url.scheme, url.netloc.rpartition("@")[2]
        key = request.headers.get(KEY_HEADER)
        super().__init__(journey, request.method, origin, url.path, key, kind)

    def send(self, attempt: Attempt) -> requests.Response:
        request = self._request.copy()
        self.stamp(request.headers, attempt)
        if self._start is not None:
            request.body.seek(self._start)
        connect, read = self._timeout
        timeout = connect or self.call.policy.connect_timeout, read
        token = flight.set((self.call, attempt))
        try:
            if not isinstance(self._adapter, _Adapter):  # Its sockets are out of our reach.
                timeout = blocking.allowance(timeout[0]) or 0, blocking.allowance(read)
            self._options["timeout"] = timeout
            response = self._adapter.send(request, **self._options)
            if self.journey.reads_body(response.status_code):
                attempt.enter("body")
                try:
                    _ = response.content
                except BaseException:
                    response.close()
                    raise
            return response
        finally:
            flight.reset(token)

    def discard(self, result: requests.Response) -> None:
        result.close()

    def head(self, response: requests.Response) -> tuple[int, Callable[[str], str | None]]:
        return response.status_code, response.headers.get

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, (*_BROKEN, TimeoutError)):
            return None
        unsent = self.call.attempts[-1].phase == "connect"
        return Failure(
            type(error).__name__,
            sent=not (unsent or caused_by(error, urllib3.exceptions.ConnectTimeoutError)),
            timed_out=isinstance(error, requests.Timeout) or caused_by(error, TimeoutError),
        )

    def own_error(self, call: Call) -> Error:
        error = super().own_error(call)
        vars(error).update(request=self._request, response=None)
        return error


class _Adapter(HTTPAdapter):
    def __init__(self, limits: Pool) -> None:
        super().__init__(pool_maxsize=max(limits.max_idle_per_host, 1))
        self._limits = limits

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        if not issubclass(pool.ConnectionCls, _Connection):
            pool.ConnectionCls = _with_deadlines(pool.ConnectionCls, self._limits)
        return pool


@functools.lru_cache(maxsize=32)
def _with_deadlines(base: type, limits: Pool) -> type:
    return type(base.__name__, (_Connection, base), {"limits": limits})


class _Reader(io.RawIOBase):
    def __init__(self, sock: socket.socket, file: Any) -> None:
        self._sock, self._timeout = sock, sock.gettimeout()
        self._file = file  # It keeps the socket open until the response is closed.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        def read(allowed: float | None) -> int:
            self._sock.settimeout(allowed)
            return self._sock.recv_into(buffer)

        return blocking.patiently(read, self._timeout, TimeoutError)

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        super().close()
        self._file.close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self.fp = io.BufferedReader(_Reader(sock, self.fp))


class _Connection(urllib3.connection.HTTPConnection):
    """urllib3's connection, with every wait bounded by the attempt, and with an age."""

    limits: Pool
    response_class = _Response
    _opened = _used = 0.0

    def connect(self) -> None:
        enter("connect")
        super().connect()
        self._opened = time.monotonic()
        enter("send")

    def _new_conn(self) -> socket.socket:
        name, timeout, dial = self._dns_host, self.timeout, super()._new_conn

        def dial_address(address: str, allowed: float | None) -> socket.socket:
            self._dns_host, self.timeout = address, allowed
            return dial()

        try:
            sock = blocking.connect(name, self.port, _pair(timeout)[0], dial_address)
        finally:
            self._dns_host, self.timeout = name, timeout
        for option in keepalive_options(self.limits):
            sock.setsockopt(*option)
        if in_flight := flight.get():
            sock.settimeout(blocking.allowance(in_flight[0].policy.tls_timeout))
        return sock

    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        enter("send")
        assert self.sock is not None
        for piece in blocking.pieces(data):
            self.sock.settimeout(blocking.allowance(None))
            super().send(piece)
        enter("headers")

    def getresponse(self) -> Any:
        try:
            return super().getresponse()
        finally:
            self._used = time.monotonic()

    @property
    def is_connected(self) -> bool:
        now, limits = time.monotonic(), self.limits
        fresh = now < self._used + limits.idle_timeout and now < self._opened + limits.max_age
        return fresh and super().is_connected
