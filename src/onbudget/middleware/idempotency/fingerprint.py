"""Read an `Idempotency-Key`, and compare a request with the first one that used its key."""

import hashlib
import re
from collections.abc import Iterable
from enum import Enum

from onbudget.http.semantics import KEY_NAME
from onbudget.middleware.asgi import Scope, header
from onbudget.middleware.idempotency.binding import Binding

LONGEST_KEY = 255
_QUOTED = re.compile(rb'"((?:[ !#-\[\]-~]|\\["\\])+)"')
_BARE = re.compile(rb"[!#-~][ -~]*")
_BOUNDARY = re.compile(rb'multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_MAX_BOUNDARIES = 1000
_DIGEST_SIZE = 16
_VERSION = b"\x02"
_V1_CREDENTIAL = re.compile(
    rb"auth|cookie|key|token|secret|session|passw|credential|jwt|signature|cert|tenant"
    rb"|user(?!-agent)"
)


class Part(Enum):
    """A fingerprint is its version, then a digest of each of these."""

    CONTENT = 0
    URL = 1
    HOST = 2
    CALLER = 3


def read_key(values: Iterable[bytes]) -> str | None:
    """The one key that the headers hold, quoted or bare. `None` if they are malformed."""
    keys = set()
    for value in values:
        value = value.strip()[: 2 * LONGEST_KEY + 3]
        if quoted := _QUOTED.fullmatch(value):
            value = re.sub(rb"\\(.)", rb"\1", quoted[1])
        elif not _BARE.fullmatch(value):
            return None
        keys.add(value.decode())
    return key if len(keys) == 1 and len(key := keys.pop()) <= LONGEST_KEY else None


class BodyDigest:
    """Hashes a body as it arrives, however it is cut into chunks.

    Most clients choose a new multipart boundary each time that they encode the same form. So the
    positions of the boundaries are hashed, and their text is not.
    """

    def __init__(self, scope: Scope) -> None:
        self._boundary = _boundary(scope)
        self._content = hashlib.sha256()
        self._length = 0
        self._positions: list[int] = []
        self._tail = b""
        """What may be the start of a boundary that ends in the next chunk."""

    def update(self, chunk: bytes) -> None:
        if not self._boundary:
            self._content.update(chunk)
            return
        allowed = _MAX_BOUNDARIES - len(self._positions)
        *parts, rest = (self._tail + chunk).split(self._boundary, allowed)
        for part in parts:
            self._add(part)
            self._positions.append(self._length)
        sure = max(len(rest) - len(self._boundary) + 1, 0)
        self._add(rest[:sure])
        self._tail = rest[sure:]

    def result(self) -> bytes:
        content = self._content.copy()
        content.update(self._tail)
        return digest(content.digest(), *(b"%d" % position for position in self._positions))

    def _add(self, content: bytes) -> None:
        self._content.update(content)
        self._length += len(content)


def fingerprint(scope: Scope, body: BodyDigest, key: str, bound: Binding) -> bytes:
    return (
        _VERSION
        + digest(scope["method"].encode(), body.result())
        + digest(*_path_and_query(scope), *bound.url)
        + digest(*bound.host)
        + digest(key.encode(), *bound.caller, *bound.session)
    )


def changed_parts(ours: bytes, stored: bytes) -> set[Part]:
    """The parts in which two fingerprints differ. If their versions differ, that is all parts."""
    if is_v1(ours) and is_v1(stored):
        starts = {Part.URL: 0, Part.CALLER: _DIGEST_SIZE}
    elif len(ours) == len(stored) and stored.startswith(_VERSION):
        starts = {part: len(_VERSION) + part.value * _DIGEST_SIZE for part in Part}
    else:
        return set(Part)
    return {
        part
        for part, at in starts.items()
        if ours[at : at + _DIGEST_SIZE] != stored[at : at + _DIGEST_SIZE]
    }


def is_v1(stored: bytes) -> bool:
    return len(stored) == 2 * _DIGEST_SIZE


def v1_fingerprint(scope: Scope, body: bytes, key: str, *, named: bool) -> bytes:
    """What onbudget 0.1.0 stored: a digest of the request, then one of its credentials."""
    boundary = _boundary(scope)
    parts = body.split(boundary, _MAX_BOUNDARIES) if boundary else [body]
    credentials = sorted(
        name + b":" + value
        for name, value in scope["headers"]
        if not named and name != KEY_NAME and _V1_CREDENTIAL.search(name)
    )
    request = digest(scope["method"].encode(), *_path_and_query(scope), *parts)
    return request + digest(key.encode(), *credentials)


def digest(*parts: bytes) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(b"%d:" % len(part))
        hashed.update(part)
    return hashed.digest()[:_DIGEST_SIZE]


def _boundary(scope: Scope) -> bytes | None:
    found = _BOUNDARY.match((header(scope, b"content-type") or b"")[:256])
    return found[1] if found else None


def _path_and_query(scope: Scope) -> tuple[bytes, bytes]:
    path = scope.get("raw_path") or scope["path"].encode(errors="surrogatepass")
    # A router redirects a path with a trailing slash to the one without, or the reverse.
    return path.rstrip(b"/"), scope.get("query_string", b"")
