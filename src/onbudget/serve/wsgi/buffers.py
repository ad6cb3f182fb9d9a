"""Buffers for bodies, so that a WSGI thread does not have to wait for a slow client."""

import shutil
import tempfile

from onbudget.middleware.idempotency.spool import Spool, Spools

MAX_BODY = 64 * 2**20
MEMORY = 32 * 2**20
DISK = 2**30


class BufferPool:
    """The memory and disk space that the requests of one worker share."""

    def __init__(self) -> None:
        self.spools = Spools(MEMORY)
        try:
            disk = min(DISK, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        except OSError:  # No folder can be written to.
            disk = 0
        self.free = MEMORY + disk


class Buffer(Spool):
    """One body. Call `reserve` before each `append`. Only `close` frees the space."""

    def __init__(self, buffers: BufferPool) -> None:
        super().__init__(buffers.spools)
        self._buffers, self._reserved = buffers, 0

    def reserve(self, size: int) -> bool:
        if size > min(self._buffers.free, MAX_BODY - self._reserved):
            return False
        self._buffers.free -= size
        self._reserved += size
        return True

    def close(self) -> None:
        self._buffers.free += self._reserved
        self._reserved = 0
        super().close()
