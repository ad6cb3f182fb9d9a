"""The supervisor binds the address. A worker listens on it once its app is ready, and accepts new
connections, and idle ones that another worker has passed on.

We do not use `create_server`, for three reasons. uvloop accepts one connection per turn, which
hides an overload in the kernel's queue. Closing a server resets the connections in that queue.
And uvicorn sets no time limit on a TLS handshake.
"""

import asyncio
import errno
import logging
import os
import socket
import ssl
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, NamedTuple

from onbudget.errors import ConfigError
from onbudget.serve.config import ServeConfig, as_config_error
from onbudget.telemetry import logs

if TYPE_CHECKING:  # The supervisor must check uvicorn before anything extends it.
    from onbudget.serve.connection import Connection

_MAX_PER_TURN = 4096
NewConnection = Callable[[bool], asyncio.Protocol]
"""It is called with True for a connection that comes from another worker."""


class Sockets(NamedTuple):
    """The sockets that the supervisor keeps open from one worker to the next."""

    listening: socket.socket
    queue: tuple[socket.socket, ...]
    """Empty, or the writer and the reader that carry idle connections between workers."""

    def close(self) -> None:
        for sock in (self.listening, *self.queue):
            sock.close()


class Listener:
    def __init__(
        self, config: ServeConfig, sockets: Sockets, tls: ssl.SSLContext | None, new: NewConnection
    ) -> None:
        self._sock, self._queue = sockets
        self._tls, self._new_connection = tls, new
        self._handshake_timeout = min(config.server.read_header_timeout, 86400) if tls else None
        self._loop = asyncio.get_running_loop()
        self.opening: set[asyncio.Task[None]] = set()
        for each in (self._sock, *self._queue):
            each.setblocking(False)
        with as_config_error(f"Cannot listen on {self._sock.getsockname()}"):
            self._sock.listen(config.options.backlog)
        self._sources = [self._sock, *self._queue[1:]]
        self._resume()

    def pass_on(self, connections: Iterable["Connection"]) -> None:
        """Give the idle connections to a worker that still serves. Closing an idle connection is
        never safe, because a request may already be on its way."""
        with suppress(OSError):  # The queue is full.
            for connection in connections:
                if self._queue and connection.is_idle:
                    sock = connection.transport.inner.get_extra_info("socket")
                    socket.send_fds(self._queue[0], [b"."], [sock.fileno()])
                    connection.transport.abort()  # This closes only our file descriptor.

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
        reused = source is not self._sock
        for _ in range(_MAX_PER_TURN):
            try:
                sock = _take_connection(source) if reused else source.accept()[0]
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
            task = self._loop.create_task(self._open(sock, reused))
            self.opening.add(task)
            task.add_done_callback(self.opening.discard)

    async def _open(self, sock: socket.socket, reused: bool) -> None:
        with suppress(OSError):  # The client left, or its handshake failed.
            if sock.family in (socket.AF_INET, socket.AF_INET6):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await self._loop.connect_accepted_socket(
                lambda: self._new_connection(reused),
                sock,
                ssl=self._tls,
                ssl_handshake_timeout=self._handshake_timeout,
            )


def _take_connection(queue: socket.socket) -> socket.socket:
    _, fds, _, _ = socket.recv_fds(queue, 1, 1)
    if not fds:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    os.set_inheritable(fds[0], False)
    return socket.socket(fileno=fds[0])


@contextmanager
def bind(host: str, port: int, uds: str | None, fd: int | None) -> Iterator[socket.socket]:
    if uds is not None:
        with _unix(uds) as sock:
            yield sock
        return
    with _tcp(host, port) if fd is None else _inherited(fd) as sock:
        if hasattr(socket, "TCP_NOTSENT_LOWAT") and sock.family != socket.AF_UNIX:
            # Otherwise the kernel buffers megabytes, and a slow reader looks like a stalled one.
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, 64 * 1024)
        yield sock


def url_of(sock: socket.socket, scheme: str) -> str:
    name = sock.getsockname()
    if not isinstance(name, tuple):
        return f"unix:{os.fsdecode(name)}"
    host = f"[{name[0]}]" if ":" in name[0] else name[0]
    return f"{scheme}://{host}:{name[1]}"


@contextmanager
def _tcp(host: str, port: int) -> Iterator[socket.socket]:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with as_config_error(f"Cannot listen on {host}:{port}", "Change --host or --port."):
            sock.bind((host, port))
        yield sock


def _inherited(fd: int) -> socket.socket:
    with as_config_error(f"--fd {fd} is not an open socket"):
        given = socket.socket(fileno=fd)
    if given.type != socket.SOCK_STREAM:
        raise ConfigError(f"--fd {fd} is not a stream socket. HTTP needs TCP or a Unix stream.")
    if fd > 2:
        given.set_inheritable(False)
        return given
    # supervisord passes the socket as standard input, which every child would keep open.
    sock = given.dup()
    with open(os.devnull, "r+b") as nothing:
        os.dup2(nothing.fileno(), given.detach())
    return sock


@contextmanager
def _unix(path: str) -> Iterator[socket.socket]:
    with socket.socket(socket.AF_UNIX) as sock:
        with as_config_error(f"Cannot listen on {path}", "Change --uds."):
            mode = _remove_if_stale(path)
            sock.bind(path)
            os.chmod(path, mode)
            identity = _identity(path)
        try:
            yield sock
        finally:
            with suppress(OSError):
                if _identity(path) == identity:  # The next server may have taken the path already.
                    os.unlink(path)


def _remove_if_stale(path: str) -> int:
    """Return the mode for the new socket. As in uvicorn, it is the old socket's mode, or 666."""
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        return 0o666
    if not stat.S_ISSOCK(mode):
        raise OSError("it exists, and is not a socket")
    with socket.socket(socket.AF_UNIX) as probe, suppress(BlockingIOError):
        probe.setblocking(False)
        try:
            probe.connect(path)
        except ConnectionRefusedError:
            os.unlink(path)
    return stat.S_IMODE(mode)


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_ino, status.st_mtime_ns
