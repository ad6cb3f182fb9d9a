"""aiohttp's streamed bodies, under `first_chunk_timeout` and `stall_timeout`."""

import asyncio
from collections.abc import Callable
from math import inf
from typing import Any

import aiohttp
from aiohttp.base_protocol import BaseProtocol

from onbudget.client.streams import StreamWatch, read_until
from onbudget.errors import DeadlineExceeded
from onbudget.retries.attempt import AttemptState


class _NoFlowControl(BaseProtocol):
    def pause_reading(self) -> None:
        pass

    def resume_reading(self, *args: Any, **options: Any) -> None:
        pass


class WatchedBody(aiohttp.StreamReader):
    """Takes a chunk from aiohttp's own reader whenever it runs out. That one still holds the
    server back, keeps aiohttp's timeouts and releases the connection."""

    def __init__(self, response: aiohttp.ClientResponse, watch: StreamWatch) -> None:
        self._source, self._close, self._watch = response.content, response.close, watch
        limit = self._source.get_read_buffer_limits()[0]
        super().__init__(_NoFlowControl(asyncio.get_running_loop()), limit)
        self.begin_http_chunk_receiving()

    async def read_first(self, attempt: AttemptState) -> None:
        # Without `stream=True` the attempt began with no such limit, so its timer will not keep it.
        has_timer = attempt.content_due < inf
        waiting = self._watch.begin(attempt)
        while waiting:
            due = inf if has_timer else attempt.content_due
            chunk = await read_until(due, self._pull, aiohttp.SocketTimeoutError)
            waiting = self._watch.hold(attempt, chunk)

    async def _pull(self) -> bytes | None:
        if self._eof:
            return None
        chunk, ends_http_chunk = await self._source.readchunk()
        self.feed_data(chunk)
        if ends_http_chunk:
            self.end_http_chunk_receiving()
        if self._source.at_eof():
            self.feed_eof()
        return chunk

    async def _wait(self, func_name: str) -> None:
        try:
            await self._watch.aread(self._pull)
        except DeadlineExceeded as error:
            self.set_exception(error)
            self._close()
            raise

    def read_nowait(self, n: int = -1) -> bytes:
        if not self._buffer and not self._eof:
            self.feed_data(chunk := self._source.read_nowait())
            self._watch.note(chunk)
            if self._source.at_eof():
                self.feed_eof()
        return super().read_nowait(n)

    def exception(self) -> BaseException | None:
        return super().exception() or self._source.exception()

    def set_exception(self, *args: Any, **options: Any) -> None:
        super().set_exception(*args, **options)
        self._source.set_exception(*args, **options)  # That is where a reader waits.

    def is_eof(self) -> bool:
        return self._source.is_eof()

    def on_eof(self, callback: Callable[[], None]) -> None:
        self._source.on_eof(callback)

    async def wait_eof(self) -> None:
        await self._source.wait_eof()
