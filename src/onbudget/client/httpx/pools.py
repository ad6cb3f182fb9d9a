"""Our pool in the place of httpcore2's, whose work grows with its size and which has no limits
for a host. That one still makes the connections, so TLS options and proxies all apply."""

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
from onbudget.client.httpx.negotiation import AsyncNegotiation, BlockingNegotiation
from onbudget.client.httpx.sockets import AsyncSockets, BlockingSockets
from onbudget.client.pool import C, PoolState, Slot, Waiter, keepalive_options
from onbudget.client.pool_settings import Pool
from onbudget.deadlines.timers import loop_timers


def _host(request: httpcore2.Request) -> Hashable:
    url = request.url
    if url.scheme not in (b"http", b"https", b"ws", b"wss"):
        raise httpcore2.UnsupportedProtocol("The URL must begin with http:// or https://.")
    return url.scheme, url.host, url.port


def _create(factory: Any, url: httpcore2.URL, negotiation: Callable[..., Any]) -> Any:
    connection = factory.create_connection(url.origin)
    if not factory._http2:
        return connection
    if url.scheme in (b"https", b"wss"):
        return negotiation(connection, cleartext=False)
    direct = type(factory) in (httpcore2.AsyncConnectionPool, httpcore2.ConnectionPool)
    known = direct and not (factory._proxy or factory._http1)  # Without TLS nothing is negotiated.
    return negotiation(connection, cleartext=True) if known else connection


def _max_streams(connection: Any) -> int | None:
    return connection.max_streams() if isinstance(connection, AsyncNegotiation) else 1


def _note_address(slot: Slot[Any]) -> None:
    """A new connection tells the attempt its address. A slot keeps it for later attempts."""
    if slot.address is None and (current := current_attempt.get()):
        slot.address = current[1].address


def _pool_timeout(request: httpcore2.Request) -> float | None:
    timeout: float | None = request.extensions.get("timeout", {}).get("pool")
    return timeout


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


class AsyncPool:
    def __init__(self, factory: httpcore2.AsyncConnectionPool, limits: Pool) -> None:
        factory._network_backend = AsyncSockets()
        factory._socket_options = keepalive_options(limits)
        self._factory, self._limits = factory, limits
        self._owner: tuple[int, asyncio.AbstractEventLoop] | None = None

    @property
    def _state(self) -> PoolState[httpcore2.AsyncConnectionInterface]:
        # A client made at import may outlive an event loop, whose connections are then useless.
        if self._owner != (owner := (os.getpid(), asyncio.get_running_loop())):
            self._owner = owner
            self._loop_state = PoolState[httpcore2.AsyncConnectionInterface](
                self._limits, loop_timers().clock, _max_streams if self._factory._http2 else None
            )
        return self._loop_state

    async def handle_async_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state = self._state
        create = partial(_create, self._factory, request.url, AsyncNegotiation)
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
            async with asyncio.timeout(_pool_timeout(request)):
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


class BlockingPool:
    def __init__(self, factory: httpcore2.ConnectionPool, limits: Pool) -> None:
        factory._network_backend = BlockingSockets(factory._network_backend)
        factory._socket_options = keepalive_options(limits)
        self._factory, self._limits = factory, limits
        self._states: dict[int, PoolState[httpcore2.ConnectionInterface]] = {}

    @property
    def _state(self) -> PoolState[httpcore2.ConnectionInterface]:
        # A forked worker must not talk over its parent's sockets. Nor do threads share an HTTP/2
        # connection: one would wait for another's read with no regard to its own deadline.
        return self._states.get(process := os.getpid()) or self._states.setdefault(
            process, PoolState(self._limits, time.monotonic)
        )

    def handle_request(self, request: httpcore2.Request) -> httpcore2.Response:
        state = self._state
        create = partial(_create, self._factory, request.url, BlockingNegotiation)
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
                response.stream = _BlockingBody(response, state, slot)
                return response

    def _wait(self, request: httpcore2.Request, create: Any) -> Slot[Any]:
        served = threading.Event()

        def wait(timeout: float | None) -> None:
            if not served.wait(timeout):
                raise TimeoutError

        with _queued(self._state, request, create, served.set) as waiter:
            blocking.wait_with_deadline(wait, _pool_timeout(request), TimeoutError)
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
        pool._retries = 0  # Its own would multiply ours, and its pauses know of no deadline.
        blocks = isinstance(pool, httpcore2.ConnectionPool)
        if blocks and not isinstance(pool._network_backend, BlockingSockets):
            pool._network_backend = BlockingSockets(pool._network_backend)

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
        _note_address(slot)
        if try_set_aside(response.status):
            slot.set_aside = True
        self._stream: Any = response.stream
        self._state = state
        self._slot: Slot[C] | None = slot
        self._read_through = False

    def _release(self) -> None:
        slot, self._slot = self._slot, None
        if slot is not None:
            self._state.release(slot, clean=self._read_through)


class _AsyncBody(_Body[httpcore2.AsyncConnectionInterface]):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            yield chunk
        self._read_through = True

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            self._release()
            if self._state.to_close:
                await _aclose(self._state)


class _BlockingBody(_Body[httpcore2.ConnectionInterface]):
    def __iter__(self) -> Iterator[bytes]:
        yield from self._stream
        self._read_through = True

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            self._release()
            _close(self._state)
