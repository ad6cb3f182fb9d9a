"""Turn a path into a route, by replacing the ids in it."""

import re
from functools import lru_cache

OBVIOUS_ID = re.compile(r"\d++(?![^/?\n])|[a-zA-Z_-]*+\d(?:\d\d|\d?[a-zA-Z])[^/?\n]*+")
"""A segment such as 42, order-123 or 7f3a. The planner also uses this on many URLs at once."""
# Names such as v2, oauth2 and line-items are kept. Anything else may be an id, address or token.
_NAME = re.compile(r"(?:[^\W\d_]{1,20}\d{0,2}|\d)?")
_LOWERCASE_WORDS = re.compile(r"(?=.{,48}$)(?:(?![a-f]{8})[a-z]{1,20}+(?:-|$))*+")
_WORD_BREAK = re.compile(r"[-_.]|(?<=[a-z]{2})(?=[A-Z][a-z])")
_RANDOM = re.compile(r"[A-Z][a-z]?[A-Z].*[a-z][A-Z]|[a-z][A-Z].*[A-Z]{2}|^[0-9a-f]{8,}$")
_TEMPLATE = re.compile(r"\{[\w:*]{1,40}\}|:[A-Za-z_]{1,40}|\*+")


def fold_ids(path: str) -> str:
    """`path` as a route: /orders/42/items becomes /orders/{id}/items."""
    return "/".join(_fold(segment.partition(";")[0]) for segment in path[:512].split("/"))


@lru_cache(maxsize=1024)
def _fold(segment: str) -> str:
    if _LOWERCASE_WORDS.fullmatch(segment):
        return segment
    if len(segment) > 48 or OBVIOUS_ID.fullmatch(segment):
        return "{id}"
    words = _WORD_BREAK.split(segment)
    is_name = all(_NAME.fullmatch(word) and not _RANDOM.search(word) for word in words)
    return segment if is_name or _TEMPLATE.fullmatch(segment) else "{id}"
