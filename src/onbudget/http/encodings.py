"""Decompress a body as it arrives, in pieces of a bounded size, in order to look inside it."""

import importlib
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

Decode: TypeAlias = Callable[[bytes], Iterator[bytes]]

_PIECE = 64 * 1024
_MOST_LAYERS = 5


def decoder(content_encoding: str) -> Decode | None:
    """`None` if we cannot decode it. For a corrupt body, the result raises its codec's error."""
    names = [name.strip() for name in content_encoding.lower().split(",")]
    names = [name for name in names if name not in ("", "identity")]
    if len(names) > _MOST_LAYERS:
        return None
    decode: Decode = _unchanged
    for name in reversed(names):
        try:
            decode = partial(_both, decode, _DECODERS[name]())
        except (KeyError, ImportError):
            return None
    return decode


def _unchanged(data: bytes) -> Iterator[bytes]:
    yield data


def _both(first: Decode, second: Decode, data: bytes) -> Iterator[bytes]:
    for piece in first(data):
        yield from second(piece)


def _either(usual: str, other: str) -> Any:
    try:
        return importlib.import_module(usual)
    except ImportError:
        return importlib.import_module(other)


class _Frames:
    """zlib's and zstd's formats, in which one frame may follow another."""

    def __init__(self, start: Callable[[], Any]) -> None:
        self._start, self._frame = start, start()

    def __call__(self, data: bytes) -> Iterator[bytes]:
        piece = b""
        while data or len(piece) == _PIECE:
            if self._frame.eof:
                self._frame = self._start()
            frame = self._frame
            yield (piece := frame.decompress(data, _PIECE))
            # zlib hands back the input that it has not used yet, and zstd keeps it.
            data = frame.unused_data if frame.eof else getattr(frame, "unconsumed_tail", b"")


class _Deflate:
    """Servers send it with or without zlib's header, which its first two bytes show."""

    def __init__(self) -> None:
        self._head = b""
        self._decode: Decode | None = None

    def __call__(self, data: bytes) -> Iterator[bytes]:
        if self._decode is None:
            data = self._head = self._head + data
            if len(data) < 2:
                return
            wrapped = data[0] & 15 == zlib.DEFLATED and int.from_bytes(data[:2]) % 31 == 0
            bits = zlib.MAX_WBITS if wrapped else -zlib.MAX_WBITS
            self._head, self._decode = b"", _Frames(partial(zlib.decompressobj, bits))
        yield from self._decode(data)


class _Brotli:
    def __init__(self) -> None:
        self._state = _either("brotli", "brotlicffi").Decompressor()

    def __call__(self, data: bytes) -> Iterator[bytes]:
        while piece := self._state.process(data, output_buffer_limit=_PIECE):
            yield piece
            data = b""


_DECODERS: dict[str, Callable[[], Decode]] = {
    "gzip": lambda: _Frames(partial(zlib.decompressobj, zlib.MAX_WBITS | 16)),
    "deflate": _Deflate,
    "br": _Brotli,
    "zstd": lambda: _Frames(_either("compression.zstd", "backports.zstd").ZstdDecompressor),
}
_DECODERS["x-gzip"] = _DECODERS["gzip"]
