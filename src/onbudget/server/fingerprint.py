"""Read an `Idempotency-Key`, and tell a repeat of a request from another use of its key."""

import hashlib
import re
from collections.abc import Iterable

from onbudget.core.wire import KEY_NAME
from onbudget.server.asgi import Scope, header

LONGEST_KEY = 255
_QUOTED = re.compile(rb'"((?:[ !#-\[\]-~]|\\["\\])+)"')
_BARE = re.compile(rb"[!#-~][ -~]*")
_CREDENTIAL = re.compile(
    rb"auth|cookie|key|token|secret|session|passw|credential|jwt|signature|cert|tenant"
    rb"|user(?!-agent)"
)
_BOUNDARY = re.compile(rb'multipart/.*boundary="?([^";]+)', re.IGNORECASE)
_HALF = 16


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


def fingerprint(scope: Scope, body: bytes, key: str, *, named: bool) -> bytes:
    """A hash of the request, then one of its credentials, unless the app has `named` its caller."""
    # Most clients draw a new boundary each time that they encode the same form.
    boundary = _BOUNDARY.match((header(scope, b"content-type") or b"")[:256])
    parts = body.split(boundary[1], 1000) if boundary else [body]
    path = scope.get("raw_path") or scope["path"].encode(errors="surrogatepass")
    path = path.rstrip(b"/")  # A router redirects the one spelling to the other.
    request = digest(scope["method"].encode(), path, scope.get("query_string", b""), *parts)
    credentials = sorted(
        name + b":" + value
        for name, value in scope["headers"]
        if not named and name != KEY_NAME and _CREDENTIAL.search(name)
    )
    return request + digest(key.encode(), *credentials)


def same_request(one: bytes, other: bytes) -> bool:
    """Whether two fingerprints differ in their credentials at most."""
    return one[:_HALF] == other[:_HALF]


def digest(*parts: bytes) -> bytes:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(b"%d:" % len(part))
        hashed.update(part)
    return hashed.digest()[:_HALF]
