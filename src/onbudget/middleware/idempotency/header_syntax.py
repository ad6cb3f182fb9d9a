"""Split header values. Each function takes linear time, and accepts any bytes."""

import re
from collections.abc import Container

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
