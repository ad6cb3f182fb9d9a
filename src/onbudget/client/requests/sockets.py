"""urllib3's connections, with the attempt's deadline and our pool settings."""

import functools
import http.client
import io
import math
import os
import socket
import sys
import time
from typing import TYPE_CHECKING, Any

from onbudget.client import blocking
from onbudget.client.current import (
    current_attempt,
    enter,
    opening_timeout,
    reusable_since,
    try_set_aside,
)
from onbudget.client.pool_settings import Pool, keepalive_options

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection as _Base
else:
    _Base = object  # The real base is whichever class the pool would have used.


@functools.lru_cache(maxsize=32)
def with_deadlines(base: type, limits: Pool) -> type:
    if issubclass(base, Connection):
        return base
    return type(base.__name__, (Connection, base), {"limits": limits})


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

        return blocking.wait_with_deadline(read, self._timeout, TimeoutError)

    def fileno(self) -> int:
        return self._sock.fileno()

    def close(self) -> None:
        super().close()
        self._file.close()


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        self.fp = io.BufferedReader(_Reader(sock, self.fp.detach()))


class Connection(_Base):
    """urllib3's connection, which never waits longer than the attempt allows, and which expires."""

    limits: Pool
    response_class = _Response
    _expires_at = _last_ok = -math.inf
    set_aside = False
    _process: int | None = None
    _address: str | None = None

    def connect(self) -> None:
        enter("connect")
        super().connect()
        self._last_ok = time.monotonic()
        self._expires_at, self._process = self._last_ok + self.limits.max_age, os.getpid()
        enter("send")

    def _new_conn(self) -> socket.socket:
        name, timeout, dial = self._dns_host, self.timeout, super()._new_conn

        def dial_address(address: str, allowed: float | None) -> socket.socket:
            self._dns_host, self.timeout, self._address = address, allowed, address
            return dial()

        try:
            limit = opening_timeout(
                "connect", timeout if isinstance(timeout, int | float) else None
            )
            socks = sys.modules.get("urllib3.contrib.socks")
            if socks and isinstance(self, socks.SOCKSConnection):  # The proxy may look the name up.
                sock = dial_address(name, blocking.capped_timeout(limit))
            else:
                sock = blocking.connect(name, self.port, limit, dial_address)
        finally:
            self._dns_host, self.timeout = name, timeout
        for option in keepalive_options(self.limits):
            sock.setsockopt(*option)
        if current_attempt.get():
            sock.settimeout(blocking.capped_timeout(opening_timeout("tls")))
        return sock

    def send(self, data: Any) -> None:
        if self.sock is None:
            self.connect()
        if (current := current_attempt.get()) is None:
            return super().send(data)
        attempt = current[1]
        attempt.enter("send")
        attempt.address = self._address
        assert self.sock is not None
        for chunk in blocking.small_chunks(data):
            self.sock.settimeout(blocking.capped_timeout(None))
            super().send(chunk)
        return attempt.enter("headers")

    def getresponse(self, *args: Any, **options: Any) -> Any:
        response = super().getresponse(*args, **options)
        self._last_ok = time.monotonic()
        self.set_aside = try_set_aside(response.status)
        return response

    def has_idled_too_long(self) -> bool:
        return time.monotonic() >= self._last_ok + self.limits.idle_timeout

    @property
    def is_connected(self) -> bool:
        """The pool reads this before each use, and connects again if it is false."""
        fresh = not self.has_idled_too_long() and time.monotonic() < self._expires_at
        trusted = self._last_ok >= reusable_since() and self._process == os.getpid()
        return fresh and trusted and super().is_connected
