"""aiohttp's connector, with our pool settings and with retries that go somewhere else."""

import functools
import os
import socket
import time
from collections import deque
from typing import Any

import aiohttp

from onbudget.client.current import (
    best_first,
    current_attempt,
    enter,
    note_address,
    opening_timeout,
    reusable_since,
)
from onbudget.client.pool import keepalive_options
from onbudget.client.pool_settings import Pool
from onbudget.retries.policy import DEFAULT_OPENING_TIMEOUT

_RETIRES = "onbudget_retires"
_SET_ASIDE = "onbudget_set_aside"
_TRIM_AFTER = 0.05


def adopt(connector: aiohttp.BaseConnector) -> None:
    """The user's own connector keeps its settings. Outside our attempts it works as before."""
    if isinstance(connector, aiohttp.TCPConnector) and not isinstance(connector, _AttemptAware):
        base: type = type(connector)
        connector.__class__ = _attempt_aware(base)


def set_aside(response: aiohttp.ClientResponse) -> None:
    """Its connection takes no more calls, and is closed once it has been idle for long enough."""
    if response._protocol is not None:
        vars(response._protocol)[_SET_ASIDE] = True


@functools.cache
def _attempt_aware(base: type) -> type:
    bases = (_AttemptAware,) if base is aiohttp.TCPConnector else (_AttemptAware, base)
    return type(base.__name__, bases, {})


class _AttemptAware(aiohttp.TCPConnector):
    """Says how far an attempt has got, and keeps it away from connections that may have failed."""

    _process: int | None = None

    async def _get(self, key: Any, *args: Any) -> Any:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._conns.clear()  # They are the parent's, so they are not ours to close.
        idle, since = self._conns.get(key) or deque(), reusable_since()
        for newer, (protocol, released) in enumerate(reversed(idle)):
            if released >= since and protocol.is_connected() and _SET_ASIDE not in vars(protocol):
                del idle[-1 - newer]
                idle.appendleft((protocol, released))  # aiohttp takes the first.
                if (connection := await super()._get(key, *args)) is not None:
                    _note_address(connection.transport)
                return connection
        return None

    async def _wait_for_available_connection(self, *args: Any) -> None:
        enter("pool")
        await super()._wait_for_available_connection(*args)
        enter("headers")

    async def _resolve_host(self, *args: Any, **options: Any) -> Any:
        found = best_first(await super()._resolve_host(*args, **options), lambda one: one["host"])
        note_address(found[0]["host"] if found else None)
        return found

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        enter("connect")
        protocol = await super()._create_connection(req, traces, timeout)
        enter("headers")
        _note_address(protocol.transport)
        return protocol


def _note_address(transport: Any) -> None:
    if transport is not None and (peer := transport.get_extra_info("peername")):
        note_address(peer[0])


class Connector(_AttemptAware):
    """Applies the pool's settings, and the policy's limits on opening a connection."""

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

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        if timeout.sock_connect is None:
            timeout = aiohttp.ClientTimeout(sock_connect=_one_limit(tls=req.is_ssl()))
        protocol = await super()._create_connection(req, traces, timeout)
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


def _one_limit(*, tls: bool) -> float | None:
    """aiohttp has one limit for connecting and for TLS, so limits that were set are added up."""
    if not tls or (current := current_attempt.get()) is None:
        return opening_timeout("connect")
    call, attempt = current
    connect, handshake = call.policy.connect_timeout, call.policy.tls_timeout
    if connect is None and handshake is None:
        return call.opening_timeout(attempt, None)
    return (connect or DEFAULT_OPENING_TIMEOUT) + (handshake or DEFAULT_OPENING_TIMEOUT)
