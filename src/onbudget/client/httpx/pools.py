"""Our pool, in place of httpcore2's. That one gets slower as it grows, and has no limit for a host.

It still creates the connections, so all TLS options and proxies apply.
"""

import asyncio
import os
import queue
import ssl
import time
from collections.abc import AsyncIterator, Hashable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any

import httpcore2
from httpx2._transports.default import AsyncHTTPTransport, HTTPTransport

from onbudget.client import blocking
from onbudget.client.current import current_attempt, note_address, reusable_since, try_set_aside
from onbudget.client.httpx.pool_state import HostKey, PoolState, Slot
from onbudget.client.httpx.sockets import AsyncSockets, SyncSockets, timeout_of
from onbudget.client.pool_settings import Pool, keepalive_options
from onbudget.deadlines.timers import loop_timers
from onbudget.private_names import require

# httpx2 makes its pools itself, so we cannot pass the first three to their constructor.
_POOL_NAMES = "_network_backend _socket_options _retries _connections _requests"
for _kind in (HTTPTransport, AsyncHTTPTransport):
    _transport = _kind(ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    require("httpx2", (_transport, "_pool"))
    require("httpcore2", (_transport._pool, _POOL_NAMES))


def _host(url: httpcore2.URL) -> HostKey:
    if url.scheme not in (b"http", b"https", b"ws", b"wss"):
        raise httpcore2.UnsupportedProtocol("The URL must begin with http:// or https://.")
    return url.scheme, url.host, url.port


class _Pool:
    def __init__(self, factory: Any, limits: Pool, http2: bool, cleartext: bool) -> None:
        """`factory` is httpcore2's pool. `cleartext` asks for HTTP/2 even without TLS."""
        sync = isinstance(self, SyncPool)
        factory._network_backend = SyncSockets(factory._network_backend) if sync else AsyncSockets()
        factory._socket_options = keepalive_options(limits)
        self._factory, self._limits = factory, limits
        self._http2, self._cleartext = http2, cleartext
        self._states: dict[Hashable, PoolState] = {}

    def _create(self, key: HostKey) -> Any:
        url = httpcore2.URL(scheme=key[0], host=key[1], port=key[2])
        connection = self._factory.create_connection(url.origin)
        tls = url.scheme in (b"https", b"wss")
        if not (self._http2 and (tls or self._cleartext)):
            return connection
        from onbudget.client.httpx.http2 import negotiation  # It needs h2, which is optional.

        if isinstance(self, SyncPool):
            return negotiation.SyncNegotiation(connection, cleartext=not tls)
        return negotiation.AsyncNegotiation(connection, cleartext=not tls)


class AsyncPool(_Pool, AbstractAsyncContextManager["AsyncPool"]):
    @property
    def _state(self) -> PoolState:
        # A client made at import may outlive an event loop, whose connections are then useless.
        if (owner := (os.getpid(), asyncio.get_running_loop())) not in self._states:
            self._states = {owner: PoolState(self._limits, loop_timers().clock, self._create)}
        return self._states[owner]

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state, host = self._state, _host(request.url)
        while True:
            if (slot := state.acquire(host, reusable_since())) is None:
                waiter: asyncio.Queue[Slot] = asyncio.Queue()
                with state.queued(host, waiter):
                    async with asyncio.timeout(timeout_of(request, "pool")):
                        slot = await waiter.get()
            note_address(slot.address)
            try:
                if state.to_close:
                    await _aclose(state)
                response: httpcore2.Response = await slot.connection.handle_async_request(request)
            except httpcore2.ConnectionNotAvailable:
                state.release(slot, clean=True)  # Nothing was sent on it.
            except BaseException:
                state.release(slot, clean=False)
                await _aclose(state)
                raise
            else:
                response.stream = _Body(response, state, slot)
                return response

    async def aclose(self, *_error: object) -> None:
        self._state.clear()
        await _aclose(self._state)

    __aexit__ = aclose


class SyncPool(_Pool, AbstractContextManager["SyncPool"]):
    """Threads do not share an HTTP/2 connection, because one would wait for another's read and
    miss its own deadline."""

    @property
    def _state(self) -> PoolState:
        # A forked worker must not use its parent's sockets.
        return self._states.get(process := os.getpid()) or self._states.setdefault(
            process, PoolState(self._limits, time.monotonic, self._create)
        )

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state, host = self._state, _host(request.url)
        while True:
            if (slot := state.acquire(host, reusable_since())) is None:
                waiter: queue.SimpleQueue[Slot] = queue.SimpleQueue()
                with state.queued(host, waiter):
                    slot = blocking.take(waiter, timeout_of(request, "pool"))
            note_address(slot.address)
            try:
                _close(state)
                response: httpcore2.Response = slot.connection.handle_request(request)
            except BaseException as error:
                state.release(slot, clean=False)
                _close(state)
                if not isinstance(error, httpcore2.ConnectionNotAvailable):
                    raise
            else:
                response.stream = _Body(response, state, slot)
                return response

    def close(self, *_error: object) -> None:
        self._state.clear()
        _close(self._state)

    __exit__ = close


def adopt(pool: Any) -> None:
    """Apply our rules to the pool in an `HTTPTransport` or `AsyncHTTPTransport` of the user's."""
    vars(pool).setdefault("onbudget_process", os.getpid())
    pool._retries = 0  # They would multiply ours, and their pauses would ignore the deadline.
    blocks = isinstance(pool, httpcore2.ConnectionPool)
    if blocks and not isinstance(pool._network_backend, SyncSockets):
        pool._network_backend = SyncSockets(pool._network_backend)


async def _aclose(state: PoolState) -> None:
    while state.to_close:
        await state.to_close.popleft().aclose()


def _close(state: PoolState) -> None:
    while state.to_close:
        try:
            state.to_close.popleft().close()
        except IndexError:  # Another thread took the last.
            return


class _Body:
    """A response's body, sync or async, which holds its connection's slot until it is closed."""

    def __init__(self, response: httpcore2.Response, state: PoolState, slot: Slot) -> None:
        if slot.address is None and (current := current_attempt.get()):
            slot.address = current[1].address  # Only the attempt that opened it has seen that.
        if try_set_aside(response.status):
            slot.set_aside = True
        self._stream: Any = response.stream
        self._state, self._complete = state, False
        self._slot: Slot | None = slot

    def _release(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            self._state.release(slot, clean=self._complete)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            yield chunk
        self._complete = True

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._release()
            if self._state.to_close:
                await _aclose(self._state)

    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream
        self._complete = True

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._release()
            _close(self._state)
