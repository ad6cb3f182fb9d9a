"""urllib3's connections, with a true deadline and our pool settings."""

import functools
import http.client
import io
import math
import os
import socket
import time
from typing import TYPE_CHECKING, Any

from onbudget.client import blocking
from onbudget.client.current import (
    current_attempt,
    enter,
    note_address,
    opening_timeout,
    reusable_since,
    try_set_aside,
)
from onbudget.client.pool import keepalive_options
from onbudget.client.pool_settings import Pool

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
    """urllib3's connection, with every wait bounded by the attempt, and with an age."""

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
            limit = timeout if isinstance(timeout, int | float) else opening_timeout("connect")
            if hasattr(self, "_socks_options"):  # The proxy may be the one to look the name up.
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
        if not current_attempt.get():
            return super().send(data)
        enter("send")
        note_address(self._address)
        assert self.sock is not None
        for piece in blocking.small_chunks(data):
            self.sock.settimeout(blocking.capped_timeout(None))
            super().send(piece)
        enter("headers")
        return None

    def getresponse(self, *args: Any, **options: Any) -> Any:
        response = super().getresponse(*args, **options)
        self._last_ok = time.monotonic()
        self.set_aside = try_set_aside(response.status)
        return response

    def has_idled_too_long(self) -> bool:
        return time.monotonic() >= self._last_ok + self.limits.idle_timeout

    @property
    def is_connected(self) -> bool:
        """The pool asks before each use. If the answer is no, it closes and connects again."""
        fresh = not self.has_idled_too_long() and time.monotonic() < self._expires_at
        trusted = self._last_ok >= reusable_since() and self._process == os.getpid()
        return fresh and trusted and super().is_connected
