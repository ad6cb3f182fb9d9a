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


class Upload:
    """A body that takes time to send, or that needs care before it is sent again."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._rewind: tuple[Any, Any] | None = None
        self.started = False
        self.kind: Body = self._classify(stream)

    @classmethod
    def of(cls, request: httpx2.Request) -> "Upload | None":
        stream = request.stream
        small = isinstance(stream, httpx2.ByteStream) and len(stream._stream) <= _SMALL
        return None if small else cls(stream)

    def _classify(self, stream: Any) -> Body:
        if isinstance(stream, httpx2.ByteStream):
            return "bytes"
        if isinstance(stream, MultipartStream):  # It rewinds its own files.
            parts = (getattr(field, "file", b"") for field in stream.fields)
            files = [part for part in parts if not isinstance(part, str | bytes)]
            return "bytes" if not files else "seekable" if all(map(seekable, files)) else "once"
        source = getattr(stream, "_stream", None)
        if isinstance(source, list | tuple):
            return "bytes"
        if isinstance(stream, httpx2.SyncByteStream) and seekable(source):
            # Kept on the stream, because after a redirect or a challenge the file has been read.
            start = vars(stream).setdefault("onbudget_start", source.tell())  # type: ignore[union-attr]
            self._rewind = source, start
            return "seekable"
        return "once"

    def rewind(self) -> None:
        if self._rewind is not None:
            file, start = self._rewind
            file.seek(start)
            self._stream._is_stream_consumed = False

    def stream_for(self, attempt: AttemptState, *, blocking: bool) -> Any:
        if blocking:
            fits = isinstance(self._stream, httpx2.SyncByteStream)
            return _SyncUpload(self, attempt) if fits else self._stream
        fits = isinstance(self._stream, httpx2.AsyncByteStream) or self._rewind is not None
        return _AsyncUpload(self, attempt) if fits else self._stream


class _Sending:
    """Sends the body. The header timeout starts only once it has been sent."""

    def __init__(self, upload: Upload, attempt: AttemptState) -> None:
        self._upload, self._attempt = upload, attempt

    def _begin(self) -> Any:
        self._upload.rewind()  # Here, because the pool sends a refused HTTP/2 stream again.
        self._upload.started = True
        self._attempt.enter("send")
        return self._upload._stream


class _SyncUpload(_Sending, httpx2.SyncByteStream):
    def __iter__(self) -> Iterator[bytes]:
        yield from self._begin()
        self._attempt.enter("headers")


class _AsyncUpload(_Sending, httpx2.AsyncByteStream):
    async def __aiter__(self) -> AsyncIterator[bytes]:
        stream = self._begin()
        if isinstance(stream, httpx2.AsyncByteStream):
            async for chunk in stream:
                yield chunk
        else:  # A plain file, read as httpx2 reads those of a multipart body.
            for chunk in stream:
                yield chunk
        self._attempt.enter("headers")
