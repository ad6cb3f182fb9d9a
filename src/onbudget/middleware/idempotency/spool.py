"""Buffer bodies in memory up to a limit on their total size, and beyond it in temporary files."""

import asyncio
import os
import tempfile
from collections import deque
from collections.abc import Callable
from typing import IO, TypeVar

from onbudget.deadlines.threads import InternalExecutor

T = TypeVar("T")

_SMALL_CHUNK = 64 * 1024
_FILE_CHUNK = 256 * 1024


class Spools:
    """What the spools of one middleware share."""

    def __init__(self, memory: int) -> None:
        self.free = memory
        # One thread, so that the work on a file is done in order, even after a cancellation.
        self.thread = InternalExecutor(1, "onbudget-spool")


class Spool:
    """One body. Only bytes that have arrived count, so a Content-Length reserves nothing."""

    def __init__(self, spools: Spools) -> None:
        self._spools = spools
        self._chunks: deque[bytes] = deque()
        self._file: IO[bytes] | None = None
        """Holds what follows the chunks."""
        self._file_size = self._file_read = 0
        self._reading = asyncio.Lock()

    @property
    def drained(self) -> bool:
        return not self._chunks and self._file_read == self._file_size

    async def append(self, chunk: bytes) -> None:
        """Raises `OSError` if there is no room on the disk either."""
        if not chunk:
            return
        if self._file_size or len(chunk) > self._spools.free:
            self._file_size += len(chunk)
            await self._in_thread(lambda: self._write(chunk))
            return
        self._spools.free -= len(chunk)
        if self._chunks and len(self._chunks[-1]) + len(chunk) <= _SMALL_CHUNK:
            self._chunks[-1] += chunk  # Otherwise tiny chunks would cost many times their size.
        else:
            self._chunks.append(bytes(chunk))

    async def take(self) -> bytes:
        """Remove the next chunk and return it. A cancellation loses nothing."""
        if self._chunks:
            self._spools.free += len(self._chunks[0])
            return self._chunks.popleft()
        async with self._reading:
            if self.drained:
                return b""
            start = self._file_read
            chunk = await self._in_thread(lambda: self._read(start, _FILE_CHUNK))
            self._file_read += len(chunk)
            return chunk

    async def with_whole(self, use: Callable[[bytes], T]) -> T:
        """Call `use` with the whole body. Bodies that are in files are loaded one at a time."""
        chunks, start = tuple(self._chunks), self._file_read
        if not self._file_size:
            return use(b"".join(chunks))
        return await self._in_thread(lambda: use(b"".join([*chunks, self._read(start, -1)])))

    def close(self) -> None:
        self._spools.free += sum(map(len, self._chunks))
        self._chunks.clear()
        if self._file_size:
            self._file_size = self._file_read = 0
            self._spools.thread.submit(self._close_file)

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._spools.thread, work)

    def _write(self, chunk: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile(prefix="onbudget-")  # noqa: SIM115
        self._file.seek(0, os.SEEK_END)
        self._file.write(chunk)
        self._file.flush()

    def _read(self, start: int, size: int) -> bytes:
        assert self._file is not None
        self._file.seek(start)
        return self._file.read(size)

    def _close_file(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()
