"""A 307 or 308 sends the same request, with the same key, to another URL."""

from urllib.parse import unquote, urljoin, urlsplit

from onbudget.middleware.asgi import Scope
from onbudget.middleware.idempotency.fingerprint import Part
from onbudget.middleware.idempotency.headers import hosts, normal_host
from onbudget.middleware.idempotency.stores.protocol import Response

STATUSES = (307, 308)
MAY_CHANGE = frozenset({Part.URL, Part.HOST})
"""The parts of a request that may differ from one hop to the next."""


def is_to_itself(response: Response, scope: Scope) -> bool:
    """Whether it is a router's redirect, for a trailing slash or for https.

    Any other redirect may come from the handler, after it has done its work.
    """
    host = _host_if_same_path(response, scope)
    return host is not None and (not host or _is_own(host, scope))


def is_followed(stored: Response, scope: Scope, changed: set[Part]) -> bool:
    """Whether this request is the next hop of the one that was given the `stored` response."""
    host = _host_if_same_path(stored, scope)
    if host is None or not changed <= MAY_CHANGE:
        return False
    # A redirect to itself is never stored. So if it names this very URL, it came from another.
    return _is_own(host, scope) or changed == {Part.URL}


def _host_if_same_path(response: Response, scope: Scope) -> str | None:
    """The host of a redirect to this request's path and query. It is empty in a relative URL."""
    location = dict(response.headers).get(b"location")
    if response.status not in STATUSES or location is None:
        return None
    path, query = scope["path"], scope.get("query_string", b"").decode("latin-1")
    try:
        url = urlsplit(location.decode("latin-1"))
        target = unquote(urljoin(path, url.path) if not url.netloc else url.path)
    except ValueError:
        return None
    is_same = (target.rstrip("/"), unquote(url.query)) == (path.rstrip("/"), unquote(query))
    return url.netloc if is_same else None


def _is_own(host: str, scope: Scope) -> bool:
    own = {each for _, each in hosts(scope)}
    if not own and (server := scope.get("server")):
        own = {normal_host(f"{server[0]}:{server[1]}")}
    return normal_host(host) in own
