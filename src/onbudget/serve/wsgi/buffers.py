"""The room in which bodies wait, so that a WSGI thread need not wait for a slow caller."""

import shutil
import tempfile

from onbudget.middleware.idempotency.spool import Spool, Spools

MAX_BODY = 64 * 2**20
MEMORY = 32 * 2**20
DISK = 2**30


class Buffers:
    """What the requests of one worker share."""

    def __init__(self) -> None:
        self.spools = Spools(MEMORY)
        try:
            disk = min(DISK, shutil.disk_usage(tempfile.gettempdir()).free // 2)
        except OSError:  # No folder can be written to.
            disk = 0
        self.free = MEMORY + disk


class Buffer(Spool):
    """One body. Room is reserved before each `append`, and is given back only by `close`."""

    def __init__(self, buffers: Buffers) -> None:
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
