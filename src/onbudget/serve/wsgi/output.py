"""A WSGI app's response, which a thread produces and the event loop sends to the client."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from onbudget.deadlines.scope import remaining
from onbudget.middleware.asgi import Message, Receive, Send, is_event_stream
from onbudget.serve.wsgi.buffers import Buffer, BufferPool, ClientDisconnected, Input

WINDOW = 2**20
"""How many bytes a thread may get ahead of the client before it must buffer them or wait."""
_CHUNK_COST = 128
"""This is added to each chunk's size, so that tiny or empty chunks fill the window too."""
_BATCH = 64 * 1024
_DROP_INPUT_AFTER = 100
"""If an app sends this many chunks without reading more of the request body, we discard it."""
_SET_BY_SERVER = (b"date", b"transfer-encoding")


class ResponseHead:
    def __init__(self, status: str, headers: list[tuple[str, str]]) -> None:
        code, fields = int(status[:3]), []
        bodiless = code in (204, 304)
        self.length = 0 if bodiless else None
        self.is_event_stream = False
        for text_name, text in headers:
            name = text_name.strip().lower().encode("latin-1")
            value = text.strip().encode("latin-1")
            if name == b"content-length":
                if bodiless and value != b"0":  # uvicorn would require a body of that length.
                    continue
                self.length = int(value)
            elif name == b"content-type":
                self.is_event_stream = is_event_stream(value)
            elif name in _SET_BY_SERVER:
                continue
            fields.append((name, value))
        self.message: Message = {"type": "http.response.start", "status": code, "headers": fields}


class Output:
    def __init__(self, receive: Receive, send: Send, body: Input | None, pool: BufferPool) -> None:
        self._receive, self._send, self._body, self._pool = receive, send, body, pool
        self._loop = asyncio.get_running_loop()
        self._head: ResponseHead | None = None
        self._head_lock = threading.Lock()
        self._commit_timer: asyncio.TimerHandle | None = None
        self._written = 0
        self._chunks: deque[bytes] = deque()
        self._buffer: Buffer | None = None  # Its content comes before `_chunks`.
        self._ahead = self._progress = 0
        self._returned = self._committed = self._finite = self._body_done = False
        self._thread_done = self._stopped = False
        self._changed, self._caught_up = asyncio.Event(), asyncio.Event()
        self._disconnect_task: asyncio.Task[None] | None = None
        self._sender = self._loop.create_task(self._send_all())

    # In the thread.

    def run(self, app: Callable[..., Iterable[bytes]], environ: dict[str, Any]) -> None:
        response = app(environ, self._start_response)
        try:
            self._returned = True
            self._finite |= isinstance(response, list | tuple)
            self._schedule_commit()
            for chunk in response:
                # After the deadline, write empty chunks too, so that an endless run of them stops.
                if chunk or self._committed or remaining() == 0:
                    self._write(chunk)
                    if self._excess() > 0:
                        break
            self._commit()
            self._body_done = True
            self._loop.call_soon_threadsafe(self._changed.set)
        finally:
            if hasattr(response, "close"):
                response.close()

    def _start_response(
        self, status: str, headers: list[tuple[str, str]], exc_info: Any = None
    ) -> Callable[[bytes], None]:
        with self._head_lock:
            if exc_info and self._committed:
                raise exc_info[1].with_traceback(exc_info[2])
            if self._committed:
                raise RuntimeError("The app called start_response after its response had started.")
            self._head = ResponseHead(status, headers)
        self._finite = self._head.length is not None
        if self._returned:
            self._schedule_commit()
        return self._write

    def _schedule_commit(self) -> None:
        """The head waits for the body, because until then the app may fail or replace the head.
        But the first chunk of a stream may take long, and the budget must not cut the stream."""
        if self._head is None:
            return
        if self._head.is_event_stream:
            self._commit()
        elif not self._finite and (left := remaining()):
            self._loop.call_soon_threadsafe(self._commit_later, left / 2)

    def _excess(self) -> int:
        """How many bytes the app has written beyond its Content-Length."""
        length = self._head.length if self._head else None
        return 0 if length is None else self._written - length

    def _commit(self) -> None:
        if self._head is None:
            raise RuntimeError("The app gave a response without calling start_response.")
        if not self._committed:
            self._committed = True
            self._loop.call_soon_threadsafe(self._changed.set)

    def _write(self, chunk: bytes) -> None:
        if type(chunk) is not bytes:  # Copy it, because an app may reuse a mutable chunk.
            chunk = bytes(memoryview(chunk))
        self._commit()
        self._written += len(chunk)
        if (excess := self._excess()) > 0:
            chunk = chunk[:-excess]
        if self._ahead > WINDOW and not self._stopped:
            asyncio.run_coroutine_threadsafe(self._make_room(), self._loop).result()
            self._ahead = 0
        if self._stopped:
            raise ClientDisconnected
        self._progress += 1
        self._ahead += len(chunk) + _CHUNK_COST
        self._chunks.append(chunk)
        self._loop.call_soon_threadsafe(self._changed.set)

    # On the event loop.

    def progress(self) -> int:
        """A number that grows while the app produces chunks or the client has some left to read."""
        if self._pending() and not self._stopped:
            self._progress += 1
        return self._progress

    def _commit_later(self, delay: float) -> None:
        if self._commit_timer is None and not self._stopped:
            self._commit_timer = self._loop.call_later(delay, self._commit_if_running)

    def _commit_if_running(self) -> None:
        with self._head_lock:
            if not self._thread_done:
                self._commit()

    async def flush(self) -> None:
        """Send the rest of the response, after the thread has ended."""
        self._thread_done = True
        self._changed.set()
        await self._sender

    def close(self) -> None:
        self._stop_thread()
        for pending in (self._sender, self._commit_timer, self._disconnect_task):
            if pending is not None:
                pending.cancel()
        if self._buffer is not None:
            self._buffer.close()

    def _stop_thread(self) -> None:
        self._stopped = True
        self._caught_up.set()

    async def _make_room(self) -> None:
        """Move a finite response to the buffer. A stream waits for the client instead."""
        while self._finite and self._chunks and not self._stopped:
            self._buffer = self._buffer or Buffer(self._pool)
            if not self._buffer.reserve(len(batch := self._batch())):
                self._chunks.appendleft(batch)
                break
            await self._buffer.append(batch)
        while self._chunks and not self._stopped:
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
            if await self._wait_until(lambda: self._committed) and self._head is not None:
                await self._send(self._head.message)
                await self._send_body()
        finally:
            self._stop_thread()

    async def _send_body(self) -> None:
        sent = reads = 0
        while await self._wait_until(lambda: self._pending() or self._body_done):
            if self._buffer is None or self._buffer.drained:
                chunk = self._batch()
            else:
                chunk = await self._buffer.take()
            if not self._chunks:
                self._caught_up.set()
            last = self._body_done and not self._pending()
            await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})
            if last:
                return
            if self._body is not None and self._body.reads != reads:
                sent, reads = 0, self._body.reads
            sent += 1
            self._watch_for_disconnect(sent)
            if self._pending():  # `send` never yields once the client has disconnected.
                await asyncio.sleep(0)

    async def _wait_until(self, ready: Callable[[], bool]) -> bool:
        """Return False if the thread ends first."""
        while not (is_ready := ready()) and not self._thread_done:
            await self._changed.wait()
            self._changed.clear()
        return is_ready

    def _watch_for_disconnect(self, sent: int) -> None:
        """Only `receive` reports a disconnect, and it returns any unread body first."""
        unread = self._body if self._body is not None and not self._body.arrived else None
        if self._disconnect_task is None and sent >= (2 if unread is None else _DROP_INPUT_AFTER):
            if unread is not None:
                unread.discard()
            self._disconnect_task = self._loop.create_task(self._wait_for_disconnect())

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._stop_thread()
