"""urllib3's pools and connections, under any `HTTPAdapter` that is mounted, with the attempt's
deadline and our pool settings."""

import http.client
import math
import os
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING, Any

import urllib3
from requests.adapters import HTTPAdapter

from onbudget.client import blocking
from onbudget.client.current import (
    current_attempt,
    enter,
    opening_timeout,
    reusable_since,
    try_set_aside,
)
from onbudget.client.pool_settings import Pool, keepalive_options
from onbudget.private_names import require

if TYPE_CHECKING:
    from urllib3.connection import HTTPConnection as _ConnectionBase
    from urllib3.connectionpool import HTTPConnectionPool as _PoolBase
else:
    _ConnectionBase = _PoolBase = object  # The real bases are whichever the adapter would use.

# Without these checks, a renamed method that we override would turn deadlines off silently.
# The first is public, but older versions never call it.
require("requests", (HTTPAdapter, "get_connection_with_tls_context"))
require(
    "urllib3",
    # Nothing public lets us put our connections in a pool, or keep one of them unused.
    (urllib3.connectionpool.HTTPConnectionPool, "ConnectionCls _get_conn _put_conn _new_conn"),
    # Nor can we otherwise limit a name look-up, or choose among the name's addresses.
    (urllib3.connection.HTTPConnection("localhost"), "_new_conn _dns_host is_connected"),
)

before_sending: ContextVar[Callable[[Any], None] | None] = ContextVar(
    "onbudget.before_sending", default=None
)
"""Set during an attempt. It is called with the timeout that the adapter gave to urllib3."""

_ONCE = urllib3.Retry(0, read=False)  # What requests uses when it is given no `max_retries`.


def adopt(adapter: HTTPAdapter, limits: Pool) -> None:
    """Outside our attempts, as in another session, the adapter goes on working as before."""
    if "get_connection_with_tls_context" in vars(adapter):
        return

    def find_and_adopt(*args: Any, **options: Any) -> Any:
        pool: Any = type(adapter).get_connection_with_tls_context(adapter, *args, **options)
        if isinstance(pool, urllib3.HTTPConnectionPool) and not isinstance(pool, _Pool):
            base: type = type(pool)
            pool.__class__ = _subclass(_Pool, base, limits)
        return pool

    adapter.get_connection_with_tls_context = find_and_adopt  # type: ignore[method-assign]


@lru_cache(maxsize=64)
def _subclass(ours: type, base: type, limits: Pool) -> type:
    return base if issubclass(base, ours) else type(base.__name__, (ours, base), {"limits": limits})


class _Response(http.client.HTTPResponse):
    def __init__(self, sock: socket.socket, *args: Any, **options: Any) -> None:
        super().__init__(sock, *args, **options)
        timeout = sock.gettimeout()

        def read(buffer: Any, allowed: float | None) -> int:
            sock.settimeout(allowed)
            return sock.recv_into(buffer)

        def read_with_deadline(buffer: Any) -> int:
            return blocking.wait_with_deadline(partial(read, buffer), timeout, TimeoutError)

        vars(self.fp.raw)["readinto"] = read_with_deadline


class Connection(_ConnectionBase):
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
        limit = opening_timeout("connect", timeout if isinstance(timeout, int | float) else None)

        def dial_address(address: str, allowed: float | None) -> socket.socket:
            self._dns_host, self.timeout, self._address = address, allowed, address
            return dial()

        try:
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


def _close_all(connections: deque[Connection]) -> None:
    for connection in connections:
        connection.close()


class _Pool(_PoolBase):
    limits: Pool

    @property
    def ConnectionCls(self) -> type:
        # Looked up each time, since tools such as vcrpy replace urllib3's for a while.
        base = vars(self).get("ConnectionCls") or super().ConnectionCls
        return _subclass(Connection, base, self.limits)

    @ConnectionCls.setter
    def ConnectionCls(self, chosen: type) -> None:
        vars(self)["ConnectionCls"] = chosen

    def _get_conn(self, *args: Any, **options: Any) -> Any:
        if self._aside:
            self._close_aside(keep=self.limits.max_idle_per_host)
        connection = super()._get_conn(*args, **options)
        if isinstance(connection, Connection):
            return connection
        connection.close()  # It was opened before the pool was ours.
        return self._new_conn()

    def _put_conn(self, conn: Any) -> None:
        if not (isinstance(conn, Connection) and conn.set_aside):
            super()._put_conn(conn)
            return
        self._aside.append(conn)
        if self.block:  # A blocking pool needs its slot back.
            super()._put_conn(None)

    @cached_property
    def _aside(self) -> deque[Connection]:
        aside: deque[Connection] = deque()
        weakref.finalize(self, _close_all, aside)
        return aside

    def _close_aside(self, keep: int) -> None:
        with suppress(IndexError):  # It is empty, or another thread has just emptied it.
            while len(self._aside) > keep or self._aside[0].has_idled_too_long():
                self._aside.popleft().close()

    def close(self) -> None:
        self._close_aside(keep=0)
        super().close()

    def urlopen(self, *args: Any, **options: Any) -> Any:
        if (callback := before_sending.get()) is not None:
            # The adapter's own retries would multiply ours, and their pauses ignore the deadline.
            options["retries"] = _ONCE
            callback(options.get("timeout"))
        return super().urlopen(*args, **options)
