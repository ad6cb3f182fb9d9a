"""httpcore2's sockets, with a separate TLS timeout. The blocking ones also keep the deadline.

A connect timeout that the user gave to httpx2 also covers TLS, as it does there.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import httpcore2

from onbudget.client import blocking
from onbudget.client.current import (
    best_first,
    current_attempt,
    enter,
    note_address,
    note_unreachable,
    opening_timeout,
)

NEXT_ADDRESS_AFTER = 0.25
"""How long one address is tried before the next one starts, as in Happy Eyeballs (RFC 8305)."""


class NotProcessed(httpcore2.RemoteProtocolError):
    """The server says that it did nothing with the request."""


def timeout_of(request: httpcore2.Request, step: str) -> float | None:
    timeout: float | None = request.extensions.get("timeout", {}).get(step)
    return timeout


@contextmanager
def _connecting() -> Iterator[None]:
    """An attempt that is cut inside this block has certainly not been sent."""
    enter("connect")
    try:
        yield
    except TimeoutError as error:
        raise httpcore2.ConnectTimeout("timed out") from error
    except OSError as error:
        raise httpcore2.ConnectError(error) from error
    enter("headers")


class AsyncSockets(httpcore2.AnyIOBackend):
    async def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore2.AsyncNetworkStream:
        dial = super().connect_tcp
        with _connecting():
            async with asyncio.timeout(opening_timeout("connect", timeout)):
                stream = await _avoiding_failed_addresses(
                    host, port, lambda place: dial(place, port, None, *args, **kwargs)
                )
        with suppress(OSError, TypeError):  # The server has hung up already.
            note_address(stream.get_extra_info("server_addr")[0])
        start_tls = stream.start_tls

        async def timed(ssl_context: Any, server_hostname: Any = None, timeout: Any = None) -> Any:
            with _connecting():
                return await start_tls(
                    ssl_context, server_hostname, opening_timeout("tls", timeout)
                )

        # One method is replaced, because a wrapper around the stream would slow every read.
        stream.start_tls = timed  # type: ignore[method-assign]
        return stream


async def _avoiding_failed_addresses(
    host: str, port: int, dial: Callable[[str], Awaitable[httpcore2.AsyncNetworkStream]]
) -> httpcore2.AsyncNetworkStream:
    """Given a name, httpcore2 nearly always connects to its first address."""
    current = current_attempt.get()
    if not (current and current[0].dependency.replicas.avoids_any(current[0].clock())):
        return await dial(host)
    answers = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    waiting = best_first(dict.fromkeys(str(answer[4][0]) for answer in answers))
    dials: dict[asyncio.Future[httpcore2.AsyncNetworkStream], str] = {}
    try:
        while True:
            if waiting:
                address = waiting.pop(0)
                dials[asyncio.ensure_future(dial(address))] = address
            timeout = NEXT_ADDRESS_AFTER if waiting else None
            done, _ = await asyncio.wait(dials, timeout=timeout, return_when="FIRST_COMPLETED")
            for finished in done:
                address = dials.pop(finished)
                if finished.exception() is None or not (waiting or dials):
                    return finished.result()
                note_unreachable(address)
    finally:
        for loser in dials:
            if not loser.cancel() and loser.exception() is None:
                await loser.result().aclose()


class SyncSockets(httpcore2.NetworkBackend):
    def __init__(self, inner: httpcore2.NetworkBackend) -> None:
        self._inner = inner

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore2.NetworkStream:
        def dial(address: str, allowed: float | None) -> httpcore2.NetworkStream:
            return _SyncStream(self._inner.connect_tcp(address, port, allowed, *args, **kwargs))

        with _connecting():
            return blocking.connect(host, port, opening_timeout("connect", timeout), dial)

    def connect_unix_socket(
        self, path: str, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore2.NetworkStream:
        with _connecting():
            allowed = blocking.capped_timeout(opening_timeout("connect", timeout))
            return _SyncStream(self._inner.connect_unix_socket(path, allowed, *args, **kwargs))


class _SyncStream(httpcore2.NetworkStream):
    def __init__(self, inner: httpcore2.NetworkStream) -> None:
        self._inner = inner
        vars(self).update(close=inner.close, get_extra_info=inner.get_extra_info)

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        read = partial(self._inner.read, max_bytes)
        return blocking.wait_with_deadline(read, timeout, httpcore2.ReadTimeout)

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        for piece in blocking.small_chunks(buffer):
            self._inner.write(piece, blocking.capped_timeout(timeout, httpcore2.WriteTimeout))

    def start_tls(
        self, ssl_context: Any, server_hostname: str | None = None, timeout: float | None = None
    ) -> httpcore2.NetworkStream:
        with _connecting():
            try:
                allowed = blocking.capped_timeout(opening_timeout("tls", timeout))
            except TimeoutError:
                self.close()
                raise
            return _SyncStream(self._inner.start_tls(ssl_context, server_hostname, allowed))
