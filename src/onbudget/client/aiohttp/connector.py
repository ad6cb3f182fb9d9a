"""aiohttp's connector, with our pool settings and with retries that go somewhere else."""

import asyncio
import functools
import math
import os
import socket
import time
from dataclasses import dataclass
from typing import Any

import aiohttp

from onbudget.client.current import (
    best_first,
    current_attempt,
    enter,
    note_address,
    opening_timeout,
    waiting_for_pool,
)
from onbudget.client.pool_settings import Pool, keepalive_options
from onbudget.retries.policy import DEFAULT_OPENING_TIMEOUT

_TRIM_EVERY = 0.05
_READ_SIZE = 120 * 1024
"""asyncio allocates 256 KiB for each read. From 128 KiB up, glibc may map and unmap that memory
each time, which takes a quarter of the time of a small request."""


@dataclass(slots=True)
class _Info:
    """What we know about one connection. It is the `onbudget` attribute of aiohttp's protocol."""

    address: str | None = None
    expires_at: float = math.inf
    set_aside: bool = False
    """It takes no more calls, and is closed once it has been idle for long enough."""


def _info(protocol: Any) -> _Info:
    if not hasattr(protocol, "onbudget"):
        peer = protocol.transport and protocol.transport.get_extra_info("peername")
        protocol.onbudget = _Info(peer[0] if peer else None)
    return protocol.onbudget  # type: ignore[no-any-return]


async def _no_connection() -> None:
    return None


def adopt(connector: aiohttp.BaseConnector) -> None:
    """The user's own connector keeps its settings. Outside our attempts it works as before."""
    if isinstance(connector, aiohttp.TCPConnector) and not isinstance(connector, _AttemptAware):
        base: type = type(connector)
        connector.__class__ = _attempt_aware(base)


@functools.cache
def _attempt_aware(base: type) -> type:
    bases = (_AttemptAware,) if base is aiohttp.TCPConnector else (_AttemptAware, base)
    return type(base.__name__, bases, {})


class _AttemptAware(aiohttp.TCPConnector):
    """Records how far an attempt has got, and keeps it from connections that may have failed."""

    _process: int | None = None

    def _get(self, key: Any, traces: Any) -> Any:
        if self._process != os.getpid():
            self._process = os.getpid()
            self._conns.clear()  # They belong to the parent process, so we must not close them.
        if not (idle := self._conns.get(key)):
            return _no_connection()
        current, position = current_attempt.get(), len(idle)
        since = -math.inf if current is None else current[0].reusable_since(current[1])
        while position:  # The newest first: the server is the least likely to have closed it.
            position -= 1
            protocol, released = entry = idle[position]
            info = getattr(protocol, "onbudget", None) or _info(protocol)
            if info.expires_at <= time.monotonic():
                protocol.close()
                del idle[position]
            elif released >= since and not info.set_aside and protocol.is_connected():
                del idle[position]
                idle.appendleft(entry)  # aiohttp takes the first.
                if current is not None:
                    current[1].address, current[1].connection = info.address, info
                return super()._get(key, traces)
        return _no_connection()

    async def _wait_for_available_connection(self, *args: Any) -> None:
        with waiting_for_pool():
            await super()._wait_for_available_connection(*args)

    async def _resolve_host(self, *args: Any, **options: Any) -> Any:
        found = best_first(await super()._resolve_host(*args, **options), lambda one: one["host"])
        note_address(found[0]["host"] if found else None)
        return found

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        enter("connect")
        note_address(None)  # aiohttp may have refused the connection that `_get` chose.
        protocol = await super()._create_connection(req, traces, timeout)
        enter("headers")
        if current := current_attempt.get():
            info = _info(protocol)
            current[1].address, current[1].connection = info.address, info
        return protocol


class Connector(_AttemptAware):
    """Applies the pool's settings, and the policy's limits on opening a connection."""

    def __init__(self, limits: Pool) -> None:
        self._limits, self._trimming = limits, False

        def open_socket(address: Any) -> socket.socket:
            sock = socket.socket(*address[:3])
            for option in keepalive_options(limits):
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
            timeout = aiohttp.ClientTimeout(sock_connect=_connect_timeout(tls=req.is_ssl()))
        protocol = await super()._create_connection(req, traces, timeout)
        _info(protocol).expires_at = time.monotonic() + self._limits.max_age
        if protocol.transport is not None and hasattr(protocol.transport, "max_size"):
            protocol.transport.max_size = _READ_SIZE
        if not self._trimming:
            self._trim_later()
        return protocol

    def _trim_later(self) -> None:
        # Not at each release: aiohttp releases a whole batch before any of its tasks asks again.
        self._trimming = True
        asyncio.get_running_loop().call_later(_TRIM_EVERY, self._trim)

    def _trim(self) -> None:
        """Close the idle connections that are over the limits."""
        room, per_host = self._limits.max_idle, self._limits.max_idle_per_host
        self._trimming, in_use, most = False, len(self._acquired), 0
        for key, idle in list(self._conns.items()):
            while len(idle) > min(room, per_host):
                idle.popleft()[0].close()
            room, most = room - len(idle), max(most, len(idle))
            if not idle:
                del self._conns[key]
        if in_use > min(room, per_host - most):  # There may be too many once they are released.
            self._trim_later()


def _connect_timeout(*, tls: bool) -> float | None:
    """aiohttp has one limit for connecting and for TLS, so limits that were set are added up."""
    if tls and (current := current_attempt.get()):
        limits = current[0].policy.connect_timeout, current[0].policy.tls_timeout
        if any(limits):
            return sum(limit or DEFAULT_OPENING_TIMEOUT for limit in limits)
    return opening_timeout("connect")
