"""Accept new connections, and idle ones that another worker has passed on.

We do not use `create_server`, for three reasons. uvloop accepts one connection per turn, which
hides an overload in the kernel's queue. Closing a server resets the connections in that queue.
And uvicorn sets no time limit on a TLS handshake.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from onbudget.errors import ConfigError
from onbudget.serve.config import ServeConfig, Sockets
from onbudget.telemetry import logs

_MAX_PER_TURN = 4096


class Listener:
    def __init__(
        self,
        config: ServeConfig,
        sockets: Sockets,
        tls: ssl.SSLContext | None,
        new_protocol: Callable[[bool], asyncio.Protocol],
    ) -> None:
        """`new_protocol` is called with True for a connection that comes from another worker."""
        sock, self.queue = sockets
        self._sock, self._tls, self._new_protocol = sock, tls, new_protocol
        self._handshake_timeout = min(config.server.read_header_timeout, 86400) if tls else None
        self._loop = asyncio.get_running_loop()
        self.opening: set[asyncio.Task[None]] = set()
        for each in sockets.all():
            each.setblocking(False)
        try:
            sock.listen(config.options.backlog)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {sock.getsockname()}: {error.strerror}.") from None
        self._sources = [sock, self.queue.reader] if self.queue else [sock]
        self._resume()

    def close(self) -> None:
        for source in self._sources:
            self._accept(source)
            self._loop.remove_reader(source.fileno())
        self._sources = []
        self._sock.close()

    def _resume(self) -> None:
        for source in self._sources:
            self._loop.add_reader(source.fileno(), self._accept, source)

    def _accept(self, source: socket.socket) -> None:
        queue = None if source is self._sock else self.queue
        for _ in range(_MAX_PER_TURN):
            try:
                sock = queue.get() if queue else source.accept()[0]
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:  # Most likely, the process has no free file descriptor.
                for each in self._sources:
                    self._loop.remove_reader(each.fileno())
                self._loop.call_later(0.1, self._resume)
                message = f"Cannot accept connections: {error.strerror}."
                logs.throttled(logging.ERROR, "cannot_accept", message)
                return
            task = self._loop.create_task(self._open(sock, reused=queue is not None))
            self.opening.add(task)
            task.add_done_callback(self.opening.discard)

    async def _open(self, sock: socket.socket, reused: bool) -> None:
        with suppress(OSError):  # The client left, or its handshake failed.
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: self._new_protocol(reused),
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_timeout,
            )
