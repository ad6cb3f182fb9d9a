"""httpx2's streamed bodies, under `first_chunk_timeout` and `stall_timeout`."""

from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Any

import httpx2

from onbudget.client.streams import StreamWatch
from onbudget.retries.attempt import AttemptState


class _Watched:
    def __init__(self, stream: Any, watch: StreamWatch) -> None:
        self._stream, self._watch, self._held = stream, watch, bytearray()
        self._chunks: Any = aiter(stream) if isinstance(self, AsyncStream) else iter(stream)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)  # httpx2 asks its own stream for the elapsed time.

    def _take_held(self) -> bytes:
        held, self._held = self._held, bytearray()
        return bytes(held)


class SyncStream(_Watched, httpx2.SyncByteStream):
    def read_first(self, attempt: AttemptState) -> None:
        read = partial(next, self._chunks, None)
        self._held = self._watch.read_first(attempt, read, httpx2.ReadTimeout)

    def __iter__(self) -> Iterator[bytes]:
        if self._held:
            yield self._take_held()
        try:
            yield from iter(partial(self._watch.read, partial(next, self._chunks, None)), None)
        except Exception:
            self.close()
            raise

    def close(self) -> None:
        try:
            if hasattr(self._chunks, "close") and not getattr(self._chunks, "gi_running", False):
                self._chunks.close()
        finally:
            self._stream.close()


class AsyncStream(_Watched, httpx2.AsyncByteStream):
    async def _next(self) -> bytes | None:
        return await anext(self._chunks, None)

    async def read_first(self, attempt: AttemptState) -> None:
        waiting = self._watch.begin(attempt)
        while waiting:
            self._held += (chunk := await self._next()) or b""
            waiting = self._watch.hold(attempt, chunk)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        if self._held:
            yield self._take_held()
        try:
            while (chunk := await self._watch.aread(self._next)) is not None:
                yield chunk
        except Exception:
            await self.aclose()
            raise

    async def aclose(self) -> None:
        try:
            # It is running if another task closes the response in the middle of a read.
            if hasattr(self._chunks, "aclose") and not getattr(self._chunks, "ag_running", False):
                await self._chunks.aclose()
        finally:
            await self._stream.aclose()
