"""Accept connections. We do it ourselves, since the event loops get three things wrong for us:
uvloop takes one connection a turn, which hides an overload in the kernel's queue; closing a
listener resets the connections still in that queue; and uvicorn sets no limit on a handshake."""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from onbudget.errors import ConfigError
from onbudget.serve.connection_queue import Handover, MovableConnection
from onbudget.telemetry.logs import logger

_MOST_IN_A_TURN = 4096


class Listener:
    """Takes new connections from `sock`, and from `handover` those that another worker has left."""

    def __init__(
        self,
        sock: socket.socket,
        handover: Handover | None,
        protocol: Callable[[], MovableConnection],
        *,
        tls: ssl.SSLContext | None,
        handshake_timeout: float,
        backlog: int,
    ) -> None:
        self._sock, self._handover, self._protocol, self._tls = sock, handover, protocol, tls
        self._handshake_timeout = min(handshake_timeout, 86400) if tls else None
        self._loop = asyncio.get_running_loop()
        self._complained = -math.inf
        self.opening: set[asyncio.Task[None]] = set()
        self.closed = False
        sock.setblocking(False)
        try:
            sock.listen(backlog)
        except OSError as error:
            raise ConfigError(f"Cannot listen on {sock.getsockname()}: {error.strerror}.") from None
        self._sources = [(sock, self._accept)]
        if handover is not None:
            self._sources.append((handover.inbox, self._adopt))
        self._resume()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            for source, take in self._sources:
                take()
                self._loop.remove_reader(source.fileno())
            self._sock.close()

    def _resume(self) -> None:
        for source, take in () if self.closed else self._sources:
            self._loop.add_reader(source.fileno(), take)

    def _accept(self) -> None:
        self._take(lambda: self._sock.accept()[0], self._protocol)

    def _adopt(self) -> None:
        assert self._handover is not None
        self._take(self._handover.receive, lambda: self._protocol().adopted())

    def _take(
        self, source: Callable[[], socket.socket], protocol: Callable[[], MovableConnection]
    ) -> None:
        for _ in range(_MOST_IN_A_TURN):
            try:
                connection = source()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:  # Out of file descriptors, most likely.
                self._pause(error)
                return
            task = self._loop.create_task(self._open(connection, protocol))
            self.opening.add(task)
            task.add_done_callback(self.opening.discard)

    def _pause(self, error: OSError) -> None:
        for source, _ in self._sources:
            self._loop.remove_reader(source.fileno())
        self._loop.call_later(0.1, self._resume)
        if self._loop.time() - self._complained > 10:
            self._complained = self._loop.time()
            logger.error("Cannot accept connections: %s.", error.strerror)

    async def _open(
        self, connection: socket.socket, protocol: Callable[[], MovableConnection]
    ) -> None:
        with suppress(OSError):  # The client left, or failed its handshake.
            if connection.family in (socket.AF_INET, socket.AF_INET6):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                protocol, connection, ssl=self._tls, ssl_handshake_timeout=self._handshake_timeout
            )
