"""httpcore2's sockets, with a TLS timeout of their own and, when they block, a true deadline."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpcore2

from onbudget.client import blocking
from onbudget.client.exchange import enter, flight


@contextmanager
def _connecting() -> Iterator[None]:
    """Until this ends, a cut attempt is known not to have been sent."""
    enter("connect")
    try:
        yield
    except TimeoutError as error:
        raise httpcore2.ConnectTimeout("timed out") from error
    except OSError as error:
        raise httpcore2.ConnectError(error) from error
    enter("headers")


def _tls_timeout(connect_timeout: float | None) -> float | None:
    """The policy's, unless the user gave httpx2 a connect timeout, which covers TLS there."""
    in_flight = flight.get()
    if in_flight and connect_timeout == in_flight[0].policy.connect_timeout:
        return in_flight[0].policy.tls_timeout
    return connect_timeout


class AsyncSockets(httpcore2.AnyIOBackend):
    async def connect_tcp(self, *args: Any, **kwargs: Any) -> httpcore2.AsyncNetworkStream:
        with _connecting():
            stream = await super().connect_tcp(*args, **kwargs)
        start_tls = stream.start_tls

        async def timed(ssl_context: Any, server_hostname: Any = None, timeout: Any = None) -> Any:
            with _connecting():
                return await start_tls(ssl_context, server_hostname, _tls_timeout(timeout))

        # One method is replaced, since a wrapper round the stream would tax every read.
        stream.start_tls = timed  # type: ignore[method-assign]
        return stream


class BlockingSockets(httpcore2.NetworkBackend):
    def __init__(self, inner: httpcore2.NetworkBackend) -> None:
        self._inner = inner

    def connect_tcp(
        self, host: str, port: int, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore2.NetworkStream:
        def dial(address: str, allowed: float | None) -> httpcore2.NetworkStream:
            return self._inner.connect_tcp(address, port, allowed, *args, **kwargs)

        with _connecting():
            return _BlockingStream(blocking.connect(host, port, timeout, dial))

    def connect_unix_socket(
        self, path: str, timeout: float | None = None, *args: Any, **kwargs: Any
    ) -> httpcore2.NetworkStream:
        with _connecting():
            allowed = blocking.allowance(timeout)
            return _BlockingStream(self._inner.connect_unix_socket(path, allowed, *args, **kwargs))


class _BlockingStream(httpcore2.NetworkStream):
    def __init__(self, inner: httpcore2.NetworkStream) -> None:
        self._inner = inner

    def read(self, max_bytes: int, timeout: float | None = None) -> bytes:
        try:
            return blocking.patiently(
                lambda allowed: self._inner.read(max_bytes, allowed), timeout, httpcore2.ReadTimeout
            )
        except TimeoutError as error:
            raise httpcore2.ReadTimeout("timed out") from error

    def write(self, buffer: bytes, timeout: float | None = None) -> None:
        try:
            for piece in blocking.pieces(buffer):
                self._inner.write(piece, blocking.allowance(timeout))
        except TimeoutError as error:
            raise httpcore2.WriteTimeout("timed out") from error

    def start_tls(
        self,
        ssl_context: ssl.SSLContext,
        server_hostname: str | None = None,
        timeout: float | None = None,
    ) -> httpcore2.NetworkStream:
        with _connecting():
            try:
                allowed = blocking.allowance(_tls_timeout(timeout))
            except TimeoutError:
                self.close()
                raise
            return _BlockingStream(self._inner.start_tls(ssl_context, server_hostname, allowed))

    def close(self) -> None:
        self._inner.close()

    def get_extra_info(self, info: str) -> Any:
        return self._inner.get_extra_info(info)
