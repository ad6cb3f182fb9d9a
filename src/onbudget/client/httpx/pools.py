"""Our pool, in place of httpcore2's. That one gets slower as it grows, and has no limit for a host.

It still creates the connections, so all TLS options and proxies apply.
"""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, Self

import httpcore2

from onbudget.client import blocking
from onbudget.client.current import (
    current_attempt,
    enter,
    note_address,
    reusable_since,
    try_set_aside,
)
from onbudget.client.httpx.negotiation import AsyncNegotiation, SyncNegotiation, timeout_of
from onbudget.client.httpx.private import check_httpcore2
from onbudget.client.httpx.sockets import AsyncSockets, SyncSockets
from onbudget.client.pool import C, PoolState, Slot, Waiter
from onbudget.client.pool_settings import Pool, keepalive_options
from onbudget.deadlines.timers import loop_timers

check_httpcore2()


def _host(request: httpcore2.Request) -> Hashable:
    url = request.url
    if url.scheme not in (b"http", b"https", b"ws", b"wss"):
        raise httpcore2.UnsupportedProtocol("The URL must begin with http:// or https://.")
    return url.scheme, url.host, url.port


def _max_streams(connection: Any) -> int | None:
    return connection.max_streams() if isinstance(connection, AsyncNegotiation) else 1


@contextmanager
def _queued(
    state: PoolState[C], request: httpcore2.Request, create: Any, wake: Callable[[], object]
) -> Iterator[Waiter[C]]:
    """Hold a place in the queue while the block waits for `wake`, and give it up if that fails."""
    enter("pool")
    waiter = state.queue(_host(request), create, wake)
    try:
        yield waiter
    except BaseException as error:
        state.leave(waiter)
        if isinstance(error, TimeoutError):
            raise httpcore2.PoolTimeout("no free connection") from None
        raise
    enter("headers")


class _Pool:
    negotiation: type[AsyncNegotiation | SyncNegotiation]

    def __init__(self, factory: Any, limits: Pool, http2: bool, cleartext: bool) -> None:
        """`factory` is httpcore2's pool. `cleartext` asks for HTTP/2 even without TLS."""
        sync = self.negotiation is SyncNegotiation
        factory._network_backend = SyncSockets(factory._network_backend) if sync else AsyncSockets()
        factory._socket_options = keepalive_options(limits)
        self._factory, self._limits = factory, limits
        self._http2, self._cleartext = http2, cleartext
        self._states: dict[Hashable, PoolState[Any]] = {}

    def _create(self, url: httpcore2.URL) -> Any:
        connection, tls = (
            self._factory.create_connection(url.origin),
            url.scheme in (b"https", b"wss"),
        )
        if self._http2 and (tls or self._cleartext):
            return self.negotiation(connection, cleartext=not tls)
        return connection


class AsyncPool(_Pool):
    negotiation = AsyncNegotiation

    @property
    def _state(self) -> PoolState[httpcore2.AsyncConnectionInterface]:
        # A client made at import may outlive an event loop, whose connections are then useless.
        if (owner := (os.getpid(), asyncio.get_running_loop())) not in self._states:
            max_streams = _max_streams if self._http2 else None
            self._states = {owner: PoolState(self._limits, loop_timers().clock, max_streams)}
        return self._states[owner]

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state, create = self._state, partial(self._create, request.url)
        while True:
            slot = state.acquire(_host(request), create, reusable_since())
            slot = slot or await self._wait(request, create)
            note_address(slot.address)
            try:
                if state.to_close:
                    await _aclose(state)
                response = await slot.connection.handle_async_request(request)
            except httpcore2.ConnectionNotAvailable:
                state.release(slot, clean=True)  # Nothing was sent on it.
            except BaseException:
                state.release(slot, clean=False)
                await _aclose(state)
                raise
            else:
                response.stream = _AsyncBody(response, state, slot)
                return response

    async def _wait(self, request: httpcore2.Request, create: Any) -> Slot[Any]:
        served = asyncio.Event()
        with _queued(self._state, request, create, served.set) as waiter:
            async with asyncio.timeout(timeout_of(request, "pool")):
                await served.wait()
        assert waiter.slot is not None
        return waiter.slot

    async def aclose(self) -> None:
        self._state.clear()
        await _aclose(self._state)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()


class SyncPool(_Pool):
    negotiation = SyncNegotiation

    @property
    def _state(self) -> PoolState[httpcore2.ConnectionInterface]:
        # A forked worker must not use its parent's sockets. Threads do not share an HTTP/2
        # connection, because one would wait for another's read and miss its own deadline.
        return self._states.get(process := os.getpid()) or self._states.setdefault(
            process, PoolState(self._limits, time.monotonic)
        )

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state, create = self._state, partial(self._create, request.url)
        while True:
            slot = state.acquire(_host(request), create, reusable_since())
            slot = slot or self._wait(request, create)
            note_address(slot.address)
            try:
                _close(state)
                response = slot.connection.handle_request(request)
            except BaseException as error:
                state.release(slot, clean=False)
                _close(state)
                if not isinstance(error, httpcore2.ConnectionNotAvailable):
                    raise
            else:
                response.stream = _SyncBody(response, state, slot)
                return response

    def _wait(self, request: httpcore2.Request, create: Any) -> Slot[Any]:
        served = threading.Event()

        def wait(timeout: float | None) -> None:
            if not served.wait(timeout):
                raise TimeoutError

        with _queued(self._state, request, create, served.set) as waiter:
            blocking.wait_with_deadline(wait, timeout_of(request, "pool"), TimeoutError)
        assert waiter.slot is not None
        return waiter.slot

    def close(self) -> None:
        self._state.clear()
        _close(self._state)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class UsersPool:
    """The pool inside an `HTTPTransport` or `AsyncHTTPTransport` that the user made."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        vars(pool).setdefault("onbudget_process", os.getpid())
        pool._retries = 0  # They would multiply ours, and their pauses would ignore the deadline.
        blocks = isinstance(pool, httpcore2.ConnectionPool)
        if blocks and not isinstance(pool._network_backend, SyncSockets):
            pool._network_backend = SyncSockets(pool._network_backend)

    def leave_parents_connections(self) -> None:
        if self._pool.onbudget_process != os.getpid():
            self._pool._connections, self._pool._requests = [], []
            self._pool.onbudget_process = os.getpid()


async def _aclose(state: PoolState[httpcore2.AsyncConnectionInterface]) -> None:
    while state.to_close:
        await state.to_close.popleft().aclose()


def _close(state: PoolState[httpcore2.ConnectionInterface]) -> None:
    while state.to_close:
        try:
            state.to_close.popleft().close()
        except IndexError:  # Another thread took the last.
            return


class _Body(Generic[C]):
    """A response's body, which holds its connection's slot until it is closed."""

    def __init__(self, response: httpcore2.Response, state: PoolState[C], slot: Slot[C]) -> None:
        if slot.address is None and (current := current_attempt.get()):
            slot.address = current[1].address  # Only the attempt that opened it has seen that.
        if try_set_aside(response.status):
            slot.set_aside = True
        self._stream: Any = response.stream
        self._state = state
        self._slot: Slot[C] | None = slot
        self._complete = False

    def _release(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            self._state.release(slot, clean=self._complete)


class _AsyncBody(_Body[httpcore2.AsyncConnectionInterface]):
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


class _SyncBody(_Body[httpcore2.ConnectionInterface]):
    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream
        self._complete = True

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._release()
            _close(self._state)
