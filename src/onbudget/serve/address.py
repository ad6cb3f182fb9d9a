"""Bind the address to serve on. Nothing listens on it until the app is ready."""

import os
import socket
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onbudget.errors import ConfigError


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


def _tcp(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sock = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        sock.bind((host, port))
    except OSError as error:
        sock.close()
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Change --host or --port."
        ) from None
    return sock


def _inherited(fd: int) -> socket.socket:
    try:
        given = socket.socket(fileno=fd)
    except OSError as error:
        raise ConfigError(f"--fd {fd} is not an open socket: {error.strerror}.") from None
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
        try:
            mode = _remove_if_stale(path)
            sock.bind(path)
            os.chmod(path, mode)
            identity = _identity(path)
        except OSError as error:
            raise ConfigError(
                f"Cannot listen on {path}: {error.strerror or error}. Change --uds."
            ) from None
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
