"""Which headers a repeat must share with the first request.

A replay happens before the app's authentication, so only these headers stop one caller from getting
another's response. A key that other callers could also choose is bound to every header that is not
known to be harmless. A random key is bound only to the headers that look like credentials.
"""

import re
from typing import NamedTuple

from onbudget.middleware.asgi import HeaderField, Scope
from onbudget.middleware.idempotency import transport_headers
from onbudget.middleware.idempotency.header_syntax import name_of, split, without
from onbudget.middleware.idempotency.hosts import HOST_HEADERS, hosts, is_address
from onbudget.middleware.idempotency.signatures import without_signatures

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
_COOKIE_VALUE = re.compile(rb"[^\s,]*")


class Binding(NamedTuple):
    """The parts are separate because a redirect may change the first two, and a rerun the last."""

    url: list[bytes]
    """The URL as it was before a proxy rewrote it."""
    host: list[bytes]
    caller: list[bytes]
    session: list[bytes]
    """The cookies, if the key is random. A response that frees the key may also change them."""


UNBOUND = Binding([], [], [], [])


def binding(scope: Scope, key: str) -> Binding:
    random_key = _RANDOM_KEY.fullmatch(key) is not None
    headers = [(bytes(name), bytes(value)) for name, value in scope["headers"]]
    headers = _stable(without_signatures(headers, random_key=random_key))
    if random_key:
        session = [field for field in headers if field[0] == b"cookie"]
        caller = [(name, v) for name, v in headers if name != b"cookie" and _IDENTITY.search(name)]
        return Binding([], [], _lines(caller), _lines(session))
    return Binding(
        url=_lines([(name, url.rstrip(b"/")) for name, url in headers if name in _ORIGINAL_URL]),
        # A retry may go to another replica's address.
        host=_lines([(name, host.encode()) for name, host in hosts(scope) if not is_address(host)]),
        caller=_lines([field for field in headers if field[0] not in _ORIGINAL_URL]),
        session=[],
    )


def _lines(headers: list[HeaderField]) -> list[bytes]:
    # The values of one name keep their order: an app may use the first, or the last.
    return [b"%b:%b" % field for field in sorted(headers, key=lambda field: field[0])]


def _stable(headers: list[HeaderField]) -> list[HeaderField]:
    """The parts of the headers that stay the same between tries. Hosts are left out."""
    kept: list[HeaderField] = []
    cookies = []
    for name, value in headers:
        if name == b"cookie":
            cookies += _cookies(value)
        elif name in (b"baggage", b"correlation-context"):
            kept += [(name, entry) for entry in _baggage(value)]
        elif name == b"content-type":
            kept.append((name, b";".join(without(split(value, b";"), {b"boundary"}))))
        elif not (name in HOST_HEADERS or _is_transport(name)):
            kept.append((name, value))
    return kept + [(b"cookie", cookie) for cookie in sorted(cookies, key=name_of)]


def _is_transport(name: bytes) -> bool:
    if name in transport_headers.NAMES or name.endswith(transport_headers.SUFFIXES):
        return True
    # A header with such a prefix may still be a credential, such as CloudFront-Viewer-Cert-Subject.
    return name.startswith(transport_headers.PREFIXES) and not _IDENTITY.search(name)


def _cookies(header: bytes) -> list[bytes]:
    def is_transport(cookie: bytes) -> bool:
        name, _, value = cookie.partition(b"=")
        # A proxy may have joined two Cookie headers with a comma.
        return bool(transport_headers.COOKIES.fullmatch(name) and _COOKIE_VALUE.fullmatch(value))

    cookies = (cookie.strip() for cookie in header.split(b";"))
    return [cookie for cookie in cookies if cookie and not is_transport(cookie)]


def _baggage(header: bytes) -> list[bytes]:
    """Apps put their tenant here, and tracers put their trace."""

    def is_transport(name: bytes) -> bool:
        if name.startswith(b"sentry-"):
            return not name.startswith(b"sentry-user")
        return _is_transport(name.replace(b"_", b"-").replace(b".", b"-"))

    entries = (entry for entry in split(header, b",") if not is_transport(name_of(entry)))
    return sorted(entries, key=name_of)
