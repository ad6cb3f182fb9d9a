"""Split header values, and read hosts from them.

Each function takes linear time, and accepts any bytes.
"""

import re
from collections.abc import Container

from onbudget.middleware.asgi import Scope

HOST_HEADERS = frozenset(
    {b"host", b"x-forwarded-host", b"x-original-host", b"x-host", b"forwarded"}
    | {b"x-envoy-original-host", b"disguised-host"}
)
# An unclosed quote runs to the end, so a match never fails and nothing is tried twice.
_ITEM = {
    separators: re.compile(rb'(?:"(?:[^"\\]+|\\.)*"?|[^"%b]+)+' % separators, re.DOTALL)
    for separators in (b",", b";", b",;", b",&")
}


def split(value: bytes, separators: bytes) -> list[bytes]:
    """The items between any of the `separators`. A separator in quotes does not count."""
    return [item for found in _ITEM[separators].findall(value) if (item := found.strip())]


def name_of(item: bytes) -> bytes:
    return item.partition(b"=")[0].strip().lower()


def values_of(items: list[bytes], names: Container[bytes]) -> list[bytes]:
    """The values, unquoted and not empty, of the `name=value` items with one of these names."""
    values = (item.partition(b"=")[2].strip(b' "') for item in items if name_of(item) in names)
    return [value for value in values if value]


def without(items: list[bytes], names: Container[bytes]) -> list[bytes]:
    return [item for item in items if name_of(item) not in names]


def hosts(scope: Scope) -> list[tuple[bytes, str]]:
    """The hosts that the client and its proxies addressed, each with the name of its header."""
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
