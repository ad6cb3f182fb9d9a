"""urllib3's connections, with a true deadline and our pool settings."""

import functools
import http.client
import io
import socket
import time
from typing import Any

import urllib3
from requests.adapters import HTTPAdapter

from onbudget.client import blocking
from onbudget.client.exchange import enter, flight
from onbudget.client.pool import keepalive_options
from onbudget.core.policy import Pool


def connect_and_read(timeout: Any) -> tuple[float | None, float | None]:
    """The two numbers in any of the forms that `timeout=` takes."""
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout, timeout.read_timeout
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    return (
        connect if isinstance(connect, int | float) else None,
        read if isinstance(read, int | float) else None,
    )


def bound_by_deadlines(adapter: HTTPAdapter, limits: Pool) -> None:
    """Give an adapter our connections, whether it is ours or one that the user mounted."""
    if "get_connection_with_tls_context" in vars(adapter):
        return
    find_pool = adapter.get_connection_with_tls_context

    def find_and_adopt(*args: Any, **options: Any) -> Any:
        pool: Any = find_pool(*args, **options)
        if not issubclass(base := pool.ConnectionCls, _Connection):
            pool.ConnectionCls = _with_deadlines(base, limits)
        return pool

    adapter.get_connection_with_tls_context = find_and_adopt  # type: ignore[method-assign]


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
        self.fp = io.BufferedReader(_Reader(sock, self.fp.detach()))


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
            limit = connect_and_read(timeout)[0]
            if hasattr(self, "_socks_options"):  # The proxy may be the one to look the name up.
                sock = dial_address(name, blocking.allowance(limit))
            else:
                sock = blocking.connect(name, self.port, limit, dial_address)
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
