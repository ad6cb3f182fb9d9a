"""Find out whether a request's body can be sent again, and rewind it if it can."""

from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx2
from httpx2._multipart import MultipartStream

from onbudget.client.exchange import Body, seekable
from onbudget.retries.attempt import AttemptState

_SMALL = 64 * 1024


def duplicate(original: httpx2.Request) -> httpx2.Request:
    """A copy with headers of its own. `copy.copy` would lose the body."""
    request = httpx2.Request.__new__(httpx2.Request)
    vars(request).update(vars(original))
    request.headers = httpx2.Headers(original.headers)
    return request


def classify(stream: Any) -> Body:
    if isinstance(stream, httpx2.ByteStream):
        return "bytes"
    if isinstance(stream, MultipartStream):  # It rewinds its own files.
        parts = (getattr(field, "file", b"") for field in stream.fields)
        files = [part for part in parts if not isinstance(part, str | bytes)]
        return "bytes" if not files else "seekable" if all(map(seekable, files)) else "once"
    if isinstance(getattr(stream, "_stream", None), list | tuple):
        return "bytes"
    return "seekable" if _is_file(stream) else "once"


def _is_file(stream: Any) -> bool:
    return isinstance(stream, httpx2.SyncByteStream) and seekable(getattr(stream, "_stream", None))


def rewind(stream: Any) -> None:
    if _is_file(stream):
        # Kept on the stream, because after a redirect or a challenge the file has been read.
        stream._stream.seek(vars(stream).setdefault("onbudget_start", stream._stream.tell()))
        stream._is_stream_consumed = False


class Upload:
    """Sends an attempt's body. The header timeout starts only once it has been sent."""

    def __init__(self, body: Any, attempt: AttemptState) -> None:
        self._body, self._attempt, self.started = body, attempt, False

    @staticmethod
    def of(body: Any, attempt: AttemptState, *, blocking: bool) -> Any:
        """`None` if the body takes no time to send, or if the client cannot read its kind."""
        if isinstance(body, httpx2.ByteStream) and len(body._stream) <= _SMALL:
            return None
        if blocking:
            return _SyncUpload(body, attempt) if isinstance(body, httpx2.SyncByteStream) else None
        fits = isinstance(body, httpx2.AsyncByteStream) or _is_file(body)
        return _AsyncUpload(body, attempt) if fits else None

    def _begin(self) -> Any:
        rewind(self._body)  # Here, because the pool sends a refused HTTP/2 stream again.
        self.started = True
        self._attempt.enter("send")
        return self._body


class _SyncUpload(Upload, httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        yield from self._begin()
        self._attempt.enter("headers")


class _AsyncUpload(Upload, httpx2.AsyncByteStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        if isinstance(body := self._begin(), httpx2.AsyncByteStream):
            async for chunk in body:
                yield chunk
        else:  # A plain file, read as httpx2 reads those of a multipart body.
            for chunk in body:
                yield chunk
        self._attempt.enter("headers")
