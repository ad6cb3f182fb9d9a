"""The hosts that a request was addressed to, according to its client and its proxies."""

import re

from onbudget.middleware.asgi import Scope
from onbudget.middleware.idempotency.header_syntax import split, values_of

HOST_HEADERS = frozenset(
    {b"host", b"x-forwarded-host", b"x-original-host", b"x-host", b"forwarded"}
    | {b"x-envoy-original-host", b"disguised-host"}
)
_ADDRESS = re.compile(r"(\d{1,3}(\.\d{1,3}){3}|\[[\da-f:.]+\]|localhost)(:\d+)?")


def hosts(scope: Scope) -> list[tuple[bytes, str]]:
    """Pairs of a header's name and a host in that header."""
    found = []
    for name, value in scope["headers"]:
        if name in HOST_HEADERS:
            items = split(value, b",;")
            for host in values_of(items, {b"host"}) if name == b"forwarded" else items:
                found.append((bytes(name), normal_host(host.decode("latin-1"))))
    return sorted(found, key=lambda field: field[0])


def normal_host(authority: str) -> str:
    """In lower case and without a default port, so that http and https have the same host."""
    return authority.lower().removesuffix(":80").removesuffix(":443")


def is_address(host: str) -> bool:
    """Whether it points to a machine, as `10.0.0.7:8000` does, and is not the name of a site."""
    return _ADDRESS.fullmatch(host) is not None
