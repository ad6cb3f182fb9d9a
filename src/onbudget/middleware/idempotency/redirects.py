"""A 307 or 308 sends the same request, with the same key, to another URL."""

from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from onbudget.middleware.asgi import Scope
from onbudget.middleware.idempotency.fingerprint import Part
from onbudget.middleware.idempotency.hosts import hosts, normal_host
from onbudget.middleware.idempotency.stores.protocol import Response

STATUSES = (307, 308)
MAY_CHANGE = frozenset({Part.URL, Part.HOST})
"""The parts of a request that may differ from one hop to the next."""


class _Location(NamedTuple):
    relative: bool
    same_host: bool


def is_to_itself(response: Response, scope: Scope) -> bool:
    """Whether it is a router's redirect, for a trailing slash or for https.

    Any other redirect may come from the handler, after it has done its work.
    """
    location = _location_if_same_path(response, scope)
    return location is not None and (location.relative or location.same_host)


def is_followed(stored: Response, scope: Scope, changed: set[Part]) -> bool:
    """Whether this request is the next hop of the one that was given the `stored` response."""
    location = _location_if_same_path(stored, scope)
    if location is None or not changed <= MAY_CHANGE:
        return False
    # A redirect to itself is never stored. So if it names this very URL, it came from another.
    return location.same_host or changed == {Part.URL}


def _location_if_same_path(response: Response, scope: Scope) -> _Location | None:
    """`None` unless the response redirects to this request's path and query."""
    location = dict(response.headers).get(b"location")
    if response.status not in STATUSES or location is None:
        return None
    path, query = scope["path"], scope.get("query_string", b"").decode("latin-1")
    try:
        url = urlsplit(location.decode("latin-1"))
        target = unquote(urljoin(path, url.path) if not url.netloc else url.path)
    except ValueError:
        return None
    if (target.rstrip("/"), unquote(url.query)) != (path.rstrip("/"), unquote(query)):
        return None
    own = {host for _, host in hosts(scope)}
    if not own and (server := scope.get("server")):
        own = {normal_host(f"{server[0]}:{server[1]}")}
    return _Location(not url.netloc, normal_host(url.netloc) in own)
