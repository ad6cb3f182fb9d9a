"""urllib3's connections, with a true deadline and our pool settings."""

import functools
import http.client
import io
import queue
import socket
import threading
import time
from typing import Any

import urllib3
from requests.adapters import HTTPAdapter

from onbudget.client import blocking
from onbudget.client.exchange import enter, flight
from onbudget.client.pool import keepalive_options
from onbudget.core.policy import Pool

_adopting = threading.Lock()


def connect_and_read(timeout: Any) -> tuple[float | None, float | None]:
    """The two numbers in any of the forms that `timeout=` takes."""
    if isinstance(timeout, urllib3.Timeout):
        timeout = timeout.connect_timeout, timeout.read_timeout
    connect, read = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    return (
        connect if isinstance(connect, int | float) else None,
        read if isinstance(read, int | float) else None,
    )


class DeadlineAdapter(HTTPAdapter):
    def __init__(self, limits: Pool) -> None:
        super().__init__(pool_maxsize=max(limits.max_idle_per_host, 1))
        self._limits = limits

    def get_connection_with_tls_context(self, *args: Any, **options: Any) -> Any:
        pool: Any = super().get_connection_with_tls_context(*args, **options)
        with _adopting:
            if not issubclass(pool.ConnectionCls, _Connection):
                pool.ConnectionCls = _with_deadlines(pool.ConnectionCls, self._limits)
                _cap(pool, self._limits.max_per_host)
        return pool


def _cap(pool: Any, most: int) -> None:
    """urllib3 has one number for the connections kept and those open, so we count the latter."""
    get, put = pool._get_conn, pool._put_conn
    free: queue.SimpleQueue[None] = queue.SimpleQueue()  # A semaphore, at a tenth of the cost.
    for _ in range(min(most, 65536)):
        free.put(None)

    def get_connection(timeout: float | None = None) -> Any:
        enter("pool")
        try:
            blocking.patiently(lambda allowed: free.get(timeout=allowed), None, queue.Empty)
        except TimeoutError as error:
            raise urllib3.exceptions.EmptyPoolError(pool, "no free connection") from error
        return get(timeout)

    def put_connection(connection: Any) -> None:
        if connection is not None and pool.pool and len(pool.pool.queue) >= pool.pool.maxsize:
            connection.close()  # urllib3 would too, but with a warning each time.
        else:
            put(connection)
        free.put(None)

    pool._get_conn, pool._put_conn = get_connection, put_connection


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
            sock = blocking.connect(name, self.port, connect_and_read(timeout)[0], dial_address)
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
