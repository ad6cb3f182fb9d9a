"""urllib3's streamed bodies, under `first_chunk_timeout` and `stall_timeout`."""

from collections.abc import Generator
from functools import cache
from typing import Any

import requests
import urllib3
from urllib3.exceptions import ProtocolError, ReadTimeoutError, SSLError

from onbudget.client.streams import StreamWatch
from onbudget.errors import DeadlineExceeded
from onbudget.private_names import require
from onbudget.retries.attempt import AttemptState

# Nothing public sees a body's bytes before they are decoded, or can put them back.
require("urllib3", (urllib3.HTTPResponse(), "_raw_read _fp read1"))

_READ_SIZE = 64 * 1024


def watch_body(response: requests.Response, watch: StreamWatch, attempt: AttemptState) -> None:
    """Wait for the first content, if the attempt must. Errors become those that requests raises."""
    raw: Any = response.raw
    if not isinstance(raw, urllib3.HTTPResponse):
        return
    base: type = type(raw)
    raw.__class__ = _watched(base)
    assert isinstance(raw, _Watched)
    raw.watch, raw.held = watch, bytearray()
    try:
        raw.held = watch.read_first(attempt, raw.next_chunk, requests.ReadTimeout)
    except ProtocolError as error:
        raise requests.exceptions.ChunkedEncodingError(error) from error
    except ReadTimeoutError as error:
        raise requests.ReadTimeout(error) from error
    except SSLError as error:
        raise requests.exceptions.SSLError(error) from error


@cache
def _watched(base: type) -> type:
    return _Watched if base is urllib3.HTTPResponse else type(base.__name__, (_Watched, base), {})


class _Watched(urllib3.HTTPResponse):
    """Every way to read it goes through `_raw_read`, which takes what has arrived and no more."""

    watch: StreamWatch
    held: bytearray
    _stalled: DeadlineExceeded | None = None

    def next_chunk(self) -> bytes | None:
        return super()._raw_read(_READ_SIZE, read1=hasattr(self._fp, "read1")) or None

    def _raw_read(self, amt: int | None = None, *, read1: bool = False) -> bytes:
        if self._stalled is not None:  # It must not look as if the body had ended.
            raise self._stalled
        held, wanted = self.held, 1 if read1 else amt
        try:
            while wanted is None or len(held) < wanted:
                if (chunk := self.watch.read(self.next_chunk)) is None:
                    break
                held += chunk
        except DeadlineExceeded as error:
            self._stalled = error
            self.close()
            self.release_conn()
            raise
        data = bytes(held[:amt])
        del held[:amt]
        return data

    def stream(
        self, amt: int | None = _READ_SIZE, decode_content: bool | None = None
    ) -> Generator[bytes, None, None]:
        while data := self.read1(amt, decode_content):
            yield data

    def read_chunked(
        self, amt: int | None = None, decode_content: bool | None = None
    ) -> Generator[bytes, None, None]:
        return self.stream(amt, decode_content)

    def close(self) -> None:
        self.held.clear()
        super().close()

    @property
    def closed(self) -> bool:
        return not self.held and super().closed
