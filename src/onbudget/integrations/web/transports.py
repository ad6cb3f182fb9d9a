"""httpx and httpx2: mark each call, and each read of its body, for the hooks in httpcore.

We never cancel a whole call, because httpx then loses a slot of its pool. Only a single wait is
cut, and httpcore cleans up as it does after any other timeout.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import QUEUE, WaitKind
from onbudget.integrations.web import httpcore, httpcore_http2
from onbudget.integrations.web.calls import HttpCall, current_call, is_left_alone, run_with


class _Call(HttpCall):
    def __init__(self, httpx: Any, request: Any) -> None:
        super().__init__(request.method, request.url)
        self._httpx, self._request = httpx, request

    def library_error(self, kind: WaitKind) -> Any:
        error = self._httpx.PoolTimeout if kind == QUEUE else self._httpx.ReadTimeout
        return error("timed out", request=self._request)


def install(patches: Patches, name: str, core_name: str) -> None:
    httpx = import_module(name)
    httpcore.install(patches, core_name)
    httpcore_http2.install(patches, core_name)
    body, async_body = _bodies(httpx)

    def send(handle: Any, transport: Any, /, request: Any) -> Any:
        work = partial(handle, transport, request)
        if is_left_alone():
            return run_with(current_call, None, work)
        (call := _Call(httpx, request)).refuse_if_late()
        response = run_with(current_call, call, work)
        response.stream = body(response.stream, call)
        return response

    async def send_async(handle: Any, transport: Any, /, request: Any) -> Any:
        if is_left_alone() or not _runs_on_asyncio():
            return await handle(transport, request)
        (call := _Call(httpx, request)).refuse_if_late()
        response = await _run_async(call, partial(handle, transport, request))
        response.stream = async_body(response.stream, call)
        return response

    # A body may be read under a deadline although its request had none.
    patches.wrap(httpx.HTTPTransport, "handle_request", send, always=True)
    patches.wrap(httpx.AsyncHTTPTransport, "handle_async_request", send_async, always=True)


def _runs_on_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False


async def _run_async(call: HttpCall, work: Callable[[], Awaitable[Any]]) -> Any:
    token = current_call.set(call)
    try:
        with call:
            return await work()
    finally:
        current_call.reset(token)


class _Body:
    def __init__(self, stream: Any, call: HttpCall) -> None:
        self._stream, self._call = stream, call


class _SyncBody(_Body):
    def __iter__(self) -> Iterator[bytes]:
        take = partial(next, iter(self._stream), None)
        while (chunk := run_with(current_call, self._call, take)) is not None:
            yield chunk

    def close(self) -> None:
        self._stream.close()


class _AsyncBody(_Body):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = aiter(self._stream)
        try:
            while (chunk := await _run_async(self._call, partial(anext, chunks, None))) is not None:
                yield chunk
        finally:
            if close := getattr(chunks, "aclose", None):
                await close()

    async def aclose(self) -> None:
        with self._call:
            await self._stream.aclose()


@cache
def _bodies(httpx: Any) -> tuple[type, type]:
    return (
        type("ResponseStream", (_SyncBody, httpx.SyncByteStream), {}),
        type("AsyncResponseStream", (_AsyncBody, httpx.AsyncByteStream), {}),
    )
