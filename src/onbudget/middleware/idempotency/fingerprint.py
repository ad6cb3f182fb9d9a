"""Read an `Idempotency-Key`, and compare a request with the first one that used its key.

A replay happens before the app's authentication, so only the compared headers stop one caller from
getting another's response. A key that other callers could also choose is bound to every header that
is not known to be harmless. A random key is bound only to the headers that look like credentials.
"""

import hashlib
import re
from collections.abc import Iterable
from enum import Enum
from itertools import filterfalse
from typing import NamedTuple

from onbudget.http.semantics import KEY_NAME
from onbudget.middleware.asgi import HeaderField, Scope, header
from onbudget.middleware.idempotency import transport_headers
from onbudget.middleware.idempotency.headers import HOST_HEADERS, hosts, name_of, split, without
from onbudget.middleware.idempotency.signatures import without_signatures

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
# The hyphens are required, because one MD5 hash in 32 looks like a random UUID without them. Only
# an SDK's prefix is allowed. After any other, the UUID may be an id that several callers share.
_RANDOM_KEY = re.compile(
    r"((stainless|stripe)-[a-z]+-retry-)?"
    r"[\da-f]{8}-[\da-f]{4}-[47][\da-f]{3}-[89ab][\da-f]{3}-[\da-f]{12}",
    re.IGNORECASE,
)
_IDENTITY = re.compile(
    rb"auth|cookie|key|token|secret|session|passw|credential|jwt|signature|cert|tenant|user"
    rb"|account|principal|customer|identity|subject|email|login|oidc|dpop|hmac|assertion"
    rb"|workspace|project|team|merchant|company|partner|consumer|caller|owner|member|behalf"
    rb"|impersonat|(client|app|application|shop|store)[-_]?id|(?<![a-z])(org|actor|uid)"
)
_ORIGINAL_URL = frozenset(
    {b"x-envoy-original-path", b"x-envoy-original-url", b"x-forwarded-uri", b"x-forwarded-path"}
    | {b"x-original-uri", b"x-original-url", b"x-replaced-path", b"x-waws-unencoded-url"}
    | {b"x-matched-path"}
)
_ADDRESS = re.compile(r"(\d{1,3}(\.\d{1,3}){3}|\[[\da-f:.]+\]|localhost)(:\d+)?")
_COOKIE_VALUE = re.compile(rb"[^\s,]*")


class Part(Enum):
    """A fingerprint is its version, then a digest of each of these."""

    CONTENT = 0
    URL = 1
    HOST = 2
    CALLER = 3


class Binding(NamedTuple):
    """The parts are separate because a redirect may change the first two, and a rerun the last."""

    url: list[bytes]
    """The URL as it was before a proxy rewrote it."""
    host: list[bytes]
    caller: list[bytes]
    session: list[bytes]
    """The cookies, if the key is random. A response that frees the key may also change them."""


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


def of(scope: Scope, body: BodyDigest, key: str, *, named: bool) -> tuple[bytes, bytes]:
    """The request's fingerprint, and the same without its session, which a rerun may change."""
    # If the app names the caller, the key is that caller's own and no header matters.
    bound = Binding([], [], [], []) if named else binding(scope, key)
    start = _VERSION + digest(scope["method"].encode(), body.result())
    start += digest(*_path_and_query(scope), *bound.url) + digest(*bound.host)
    caller = [key.encode(), *bound.caller]
    whole = start + digest(*caller, *bound.session)
    return whole, start + digest(*caller) if bound.session else whole


def changed_parts(ours: bytes, stored: bytes) -> set[Part]:
    """The parts in which two fingerprints differ. If their versions differ, that is all parts."""
    if is_v1(ours) and is_v1(stored):
        starts = {Part.URL: 0, Part.CALLER: _DIGEST_SIZE}
    elif len(ours) == len(stored) and stored.startswith(_VERSION):
        starts = {part: len(_VERSION) + part.value * _DIGEST_SIZE for part in Part}
    else:
        return set(Part)
    size = _DIGEST_SIZE
    return {part for part, at in starts.items() if ours[at : at + size] != stored[at : at + size]}


def is_v1(stored: bytes) -> bool:
    return len(stored) == 2 * _DIGEST_SIZE


def v1_of(scope: Scope, body: bytes, key: str, *, named: bool) -> bytes:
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


def binding(scope: Scope, key: str) -> Binding:
    random_key = _RANDOM_KEY.fullmatch(key) is not None
    headers = [(bytes(name), bytes(value)) for name, value in scope["headers"]]
    headers = _stable(without_signatures(headers, random_key=random_key))
    if random_key:
        session = [field for field in headers if field[0] == b"cookie"]
        caller = [(name, v) for name, v in headers if name != b"cookie" and _IDENTITY.search(name)]
        return Binding([], [], _lines(caller), _lines(session))
    # A retry may go to another replica's address, such as `10.0.0.7:8000`.
    sites = [(name, host.encode()) for name, host in hosts(scope) if not _ADDRESS.fullmatch(host)]
    urls = [(name, url.rstrip(b"/")) for name, url in headers if name in _ORIGINAL_URL]
    caller = [field for field in headers if field[0] not in _ORIGINAL_URL]
    return Binding(_lines(urls), _lines(sites), _lines(caller), session=[])


def _lines(headers: list[HeaderField]) -> list[bytes]:
    # The values of one name keep their order: an app may use the first, or the last.
    return [b"%b:%b" % field for field in sorted(headers, key=lambda field: field[0])]


def _stable(headers: list[HeaderField]) -> list[HeaderField]:
    """The parts of the headers that stay the same between tries. Hosts are left out."""
    kept: list[HeaderField] = []
    cookies: list[bytes] = []
    for name, value in headers:
        if name == b"cookie":
            cookies += filterfalse(_is_transport_cookie, map(bytes.strip, value.split(b";")))
        elif name in (b"baggage", b"correlation-context"):
            entries = filterfalse(_is_transport_baggage, split(value, b","))
            kept += [(name, entry) for entry in sorted(entries, key=name_of)]
        elif name == b"content-type":
            kept.append((name, b";".join(without(split(value, b";"), {b"boundary"}))))
        elif not (name in HOST_HEADERS or _is_transport(name)):
            kept.append((name, value))
    return kept + [(b"cookie", cookie) for cookie in sorted(cookies, key=name_of) if cookie]


def _is_transport(name: bytes) -> bool:
    if name in transport_headers.NAMES or name.endswith(transport_headers.SUFFIXES):
        return True
    # A header with such a prefix may still be a credential, such as CloudFront-Viewer-Cert-Subject.
    return name.startswith(transport_headers.PREFIXES) and not _IDENTITY.search(name)


def _is_transport_cookie(cookie: bytes) -> bool:
    name, _, value = cookie.partition(b"=")
    # A proxy may have joined two Cookie headers with a comma.
    return bool(transport_headers.COOKIES.fullmatch(name) and _COOKIE_VALUE.fullmatch(value))


def _is_transport_baggage(entry: bytes) -> bool:
    """Apps put their tenant in the baggage, and tracers put their trace."""
    if (name := name_of(entry)).startswith(b"sentry-"):
        return not name.startswith(b"sentry-user")
    return _is_transport(name.replace(b"_", b"-").replace(b".", b"-"))
