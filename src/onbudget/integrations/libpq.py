"""Cancel requests for the drivers that are built on libpq.

Their own `cancel()` holds the GIL and has no time limit, so a silent server would freeze the
process. We call the same copy of libpq through ctypes.
"""

import asyncio
import ctypes
import socket
import struct
from ctypes import c_int, c_void_p
from typing import Any

from onbudget.integrations.postgres_cancel import CancelRequest, Driver

_FAILED, _READING, _WRITING, _OK = range(4)
_CANCEL_CODE = 80877102
_OLD_CANCEL = struct.Struct("=128sI4xii" if ctypes.sizeof(c_void_p) == 8 else "=128sIii")
"""How `PGcancel` starts before libpq 17: the address, its length, the process id and the key."""


class LibpqDriver(Driver):
    def __init__(self, path: str) -> None:
        """`path` is libpq, or an extension module that is linked to it."""
        # Calls that read the driver's connection keep the GIL, so that nobody closes it meanwhile.
        self._with_gil, self._without_gil = ctypes.PyDLL(path), ctypes.CDLL(path)
        self._can_poll = self._with_gil.PQlibVersion() >= 170000

    def pointer(self, connection: Any) -> int | None:
        """The address of its `PGconn`."""
        raise NotImplementedError

    def fileno(self, connection: Any) -> int:
        return self._read("PQsocket", connection, c_int)

    def cancel_request(self, connection: Any) -> CancelRequest:
        if self._can_poll:
            return self._poll(c_void_p(self._read("PQcancelCreate", connection, c_void_p)))
        # The only request of an older libpq blocks for ever, and no function returns the key.
        cancel = c_void_p(self._read("PQgetCancel", connection, c_void_p))
        *_, process, key = _OLD_CANCEL.unpack(ctypes.string_at(cancel, _OLD_CANCEL.size))
        self._with_gil.PQfreeCancel(cancel)
        if process != self._read("PQbackendPID", connection, c_int):
            raise ConnectionError("This libpq keeps the cancel key in another place.")
        with socket.socket(fileno=socket.dup(self.fileno(connection))) as duplicate:
            packet = struct.pack("!iiii", 16, _CANCEL_CODE, process, key)
            return _send_packet(duplicate.family, duplicate.getpeername(), packet)

    def _read(self, name: str, connection: Any, result_type: Any) -> int:
        function = getattr(self._with_gil, name)
        function.argtypes, function.restype = [c_void_p], result_type
        result: int | None = function(self.pointer(connection))
        if result is None:
            raise ConnectionError("The connection is closed.")
        return result

    async def _poll(self, cancel: c_void_p) -> None:
        """It goes to the address that the connection uses, with the same TLS settings."""
        libpq = self._without_gil
        try:
            status = _WRITING if libpq.PQcancelStart(cancel) else _FAILED
            while status in (_READING, _WRITING):
                await _ready(self._with_gil.PQcancelSocket(cancel), to_read=status == _READING)
                status = libpq.PQcancelPoll(cancel)
        finally:
            libpq.PQcancelFinish(cancel)
        if status != _OK:
            raise ConnectionError("The cancel request failed.")


async def _ready(fileno: int, *, to_read: bool) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    (loop.add_reader if to_read else loop.add_writer)(fileno, ready.set)
    try:
        await ready.wait()
    finally:
        (loop.remove_reader if to_read else loop.remove_writer)(fileno)


async def _send_packet(family: int, address: Any, packet: bytes) -> None:
    """Without TLS, as that libpq sends it. A server that requires TLS accepts this too."""
    loop = asyncio.get_running_loop()
    with socket.socket(family) as channel:
        channel.setblocking(False)
        await loop.sock_connect(channel, address)
        await loop.sock_sendall(channel, packet)
        await loop.sock_recv(channel, 1)
