"""A WSGI app's response, made in a thread and sent from the event loop at the caller's pace."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from types import TracebackType
from typing import Any, TypeAlias

from onbudget.deadlines.scope import remaining
from onbudget.middleware.asgi import Receive, Send
from onbudget.serve.wsgi.buffers import Buffer, Buffers
from onbudget.serve.wsgi.head import Head
from onbudget.serve.wsgi.input import CallerGone, Input

ExcInfo: TypeAlias = tuple[type[BaseException], BaseException, TracebackType | None]

WINDOW = 2**20
"""How far a thread may get ahead of the caller before it has to find room, or wait."""
_CHUNK_COST = 128
"""Counted for each chunk, so that tiny or empty ones fill the window too."""
_BATCH = 64 * 1024
_UNWANTED_AFTER = 100
"""An app that makes this many chunks without reading on in a request's body does not want it."""


class Output:
    def __init__(self, receive: Receive, send: Send, body: Input | None, buffers: Buffers) -> None:
        self._receive, self._send, self._body, self._buffers = receive, send, body, buffers
        self._loop = asyncio.get_running_loop()
        self._head: Head | None = None
        self._head_lock = threading.Lock()
        self._head_due: asyncio.TimerHandle | None = None
        self._written = 0
        self._chunks: deque[bytes] = deque()
        self._buffer: Buffer | None = None
        """Holds what comes before `_chunks`."""
        self._ahead = self._progress = 0
        self._returned = self._committed = self._finite = self._whole = False
        self._over = self._gone = False
        self._news, self._caught_up = asyncio.Event(), asyncio.Event()
        self._watch: asyncio.Task[None] | None = None
        self._sender = self._loop.create_task(self._send_all())

    # In the thread.

    def run(self, app: Callable[..., Iterable[bytes]], environ: dict[str, Any]) -> None:
        response = app(environ, self._start_response)
        try:
            self._returned = True
            self._finite |= isinstance(response, list | tuple)
            self._plan_commit()
            for chunk in response:
                # Once out of time, empty chunks go on too, so that an endless run of them stops.
                if chunk or self._committed or remaining() == 0:
                    self._write(chunk)
                    if self._excess() > 0:
                        break
            self._commit()
            self._whole = True
            self._loop.call_soon_threadsafe(self._news.set)
        finally:
            if hasattr(response, "close"):
                response.close()

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: ExcInfo | None = None
    ) -> Callable[[bytes], None]:
        with self._head_lock:
            if exc_info and self._committed:
                raise exc_info[1].with_traceback(exc_info[2])
            if self._committed:
                raise RuntimeError("The app called start_response after its response had started.")
            self._head = Head(status, headers)
        self._finite = self._head.length is not None
        if self._returned:
            self._plan_commit()
        return self._write

    def _plan_commit(self) -> None:
        """A head waits for the body to begin, since until then the app may fail or give another.
        A stream's first chunk may be long in coming, though, and the budget must not cut it."""
        if self._head is None:
            return
        if self._head.is_event_stream:
            self._commit()
        elif not self._finite and (left := remaining()):
            self._loop.call_soon_threadsafe(self._commit_later, left / 2)

    def _excess(self) -> int:
        """How much the app has written beyond the length that it gave."""
        length = self._head.length if self._head else None
        return 0 if length is None else self._written - length

    def _commit(self) -> None:
        if self._head is None:
            raise RuntimeError("The app gave a response without calling start_response.")
        if not self._committed:
            self._committed = True
            self._loop.call_soon_threadsafe(self._news.set)

    def _write(self, chunk: bytes) -> None:
        if type(chunk) is not bytes:  # An app may use a mutable chunk again.
            chunk = bytes(memoryview(chunk))
        self._commit()
        self._written += len(chunk)
        if (excess := self._excess()) > 0:
            chunk = chunk[:-excess]
        if self._ahead > WINDOW and not self._gone:
            asyncio.run_coroutine_threadsafe(self._make_room(), self._loop).result()
            self._ahead = 0
        if self._gone:
            raise CallerGone
        self._progress += 1
        self._ahead += len(chunk) + _CHUNK_COST
        self._chunks.append(chunk)
        self._loop.call_soon_threadsafe(self._news.set)

    # On the event loop.

    def progress(self) -> int:
        """A number that grows while the app makes chunks, or its caller has some to read."""
        if self._pending() and not self._gone:
            self._progress += 1
        return self._progress

    def _commit_later(self, delay: float) -> None:
        if self._head_due is None and not self._gone:
            self._head_due = self._loop.call_later(delay, self._commit_if_running)

    def _commit_if_running(self) -> None:
        with self._head_lock:
            if not self._over:
                self._commit()

    async def flush(self) -> None:
        """The thread has ended. Send the rest of what it made."""
        self._over = True
        self._news.set()
        await self._sender

    def close(self) -> None:
        self._stop_thread()
        self._sender.cancel()
        if self._head_due is not None:
            self._head_due.cancel()
        if self._watch is not None:
            self._watch.cancel()
        if self._buffer is not None:
            self._buffer.close()

    def _stop_thread(self) -> None:
        self._gone = True
        self._caught_up.set()

    async def _make_room(self) -> None:
        """A response that is known to end is put aside. A stream waits for its caller."""
        while self._finite and self._chunks and not self._gone:
            self._buffer = self._buffer or Buffer(self._buffers)
            if not self._buffer.reserve(len(batch := self._batch())):
                self._chunks.appendleft(batch)
                break
            await self._buffer.append(batch)
        while self._chunks and not self._gone:
            self._caught_up.clear()
            await self._caught_up.wait()

    def _batch(self) -> bytes:
        chunks, size = [], 0
        while self._chunks and size < _BATCH:
            chunks.append(self._chunks.popleft())
            size += len(chunks[-1])
        return b"".join(chunks)

    def _pending(self) -> bool:
        return bool(self._chunks) or not (self._buffer is None or self._buffer.drained)

    async def _send_all(self) -> None:
        try:
            while not (self._committed or self._over):
                await self._wait_for_news()
            if self._committed and self._head is not None:
                await self._send(self._head.message)
                await self._send_body()
        finally:
            self._stop_thread()

    async def _send_body(self) -> None:
        sent = reads = 0
        while self._pending() or self._whole or not self._over:
            if not (self._pending() or self._whole):
                await self._wait_for_news()
                continue
            if self._buffer is None or self._buffer.drained:
                chunk = self._batch()
            else:
                chunk = await self._buffer.take()
            if not self._chunks:
                self._caught_up.set()
            last = self._whole and not self._pending()
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})
            if last:
                return
            if self._body is not None and self._body.reads != reads:
                sent, reads = 0, self._body.reads
            sent += 1
            self._watch_if_due(sent)
            if self._pending():  # A `send` to a caller that has left never waits.
                await asyncio.sleep(0)

    async def _wait_for_news(self) -> None:
        await self._news.wait()
        self._news.clear()

    def _watch_if_due(self, sent: int) -> None:
        """Only `receive` tells that the caller has left, and it gives any unread body first."""
        unread = self._body if self._body is not None and not self._body.arrived else None
        if self._watch is None and sent >= (2 if unread is None else _UNWANTED_AFTER):
            if unread is not None:
                unread.abandon()
            self._watch = self._loop.create_task(self._until_gone())

    async def _until_gone(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._stop_thread()
