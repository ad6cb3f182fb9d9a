"""Accept connections. We do it ourselves, since the event loops get three things wrong for us:
uvloop takes one connection a turn, which hides an overload in the kernel's queue; closing a
listener resets the connections still in that queue; and uvicorn sets no limit on a handshake."""

import asyncio
import math
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress

from onbudget.core.errors import ConfigError
from onbudget.telemetry.logs import logger

BACKLOG = 4096


def bind(host: str, port: int) -> socket.socket:
    """Claim the port. It is not listened on until the app is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_NOTSENT_LOWAT"):
        # Otherwise the kernel holds megabytes, and a slow reader looks like one that has stopped.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 64 * 1024)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port."
        ) from None
    return sock


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        protocol: Callable[[], asyncio.Protocol],
        tls: ssl.SSLContext | None,
        handshake_timeout: float,
    ) -> None:
        self._sock, self._protocol, self._tls = sock, protocol, tls
        self._handshake_timeout = min(handshake_timeout, 86400) if tls else None
        self._loop = asyncio.get_running_loop()
        self._complained = -math.inf
        self.opening: set[asyncio.Task[None]] = set()
        sock.setblocking(False)
        sock.listen(BACKLOG)
        self._resume()

    def close(self) -> None:
        self._accept()
        self._loop.remove_reader(self._sock.fileno())
        self._sock.close()

    def _resume(self) -> None:
        if self._sock.fileno() >= 0:
            self._loop.add_reader(self._sock.fileno(), self._accept)

    def _accept(self) -> None:
        for _ in range(BACKLOG):
            try:
                connection, _address = self._sock.accept()
            except BlockingIOError:
                return
            except ConnectionAbortedError:
                continue
            except OSError as error:  # Out of file descriptors, most likely.
                self._pause(error)
                return
            task = self._loop.create_task(self._open(connection))
            self.opening.add(task)
            task.add_done_callback(self.opening.discard)

    def _pause(self, error: OSError) -> None:
        self._loop.remove_reader(self._sock.fileno())
        self._loop.call_later(0.1, self._resume)
        if self._loop.time() - self._complained > 10:
            self._complained = self._loop.time()
            logger.error("Cannot accept connections: %s.", error.strerror)

    async def _open(self, connection: socket.socket) -> None:
        with suppress(OSError):  # The client left, or failed its handshake.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                self._protocol,
                connection,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_timeout,
            )
