"""Name the route of each request, and tell a URL that is one request from a label for many."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from onbudget.http.paths import fold_ids
from onbudget.planner.logs.parsing.records import squash

MAX_ROUTES = 2000
MOST_NAMES = 200
"""More than this under one path are ids that read as words, such as slugs."""
OTHERS = "(other routes)"
UNNAMED = "(no route)"

_QUERY = re.compile(r"\?[^{\n]+")
_ORIGIN = re.compile(r"(?:[a-zA-Z]{2,8}:)?//(?:[^/]*@)?([^/]*)")
_VERSION = re.compile(
    r"/(?:v\d[\d.]*+(?:(?:alpha|beta)\d*+)?|\d\.\d|20\d\d-\d\d(?:-\d\d)?|(?<=/api/)\d)(?=/[^\d])"
)
"""Of an API. Its digits are the same for every request, so they are no id."""
# A quick pass over a whole batch, so that most URLs share a few shapes and `fold_ids` runs seldom.
_PLAIN_IDS = re.compile(
    rf"/(?<!//)(?!{_VERSION.pattern[1:]})"
    r"(?:\d++(?=[/?\n])|[a-zA-Z_-]*+\d(?:\d\d|\d?[a-zA-Z])[^/?\n]*+)"
)
_ONE_REQUEST = re.compile(r"(?:https?:)?/(?!.*(?:[{*<]|/:|%7B))\S*")
_PARTICULAR = re.compile(r"(?:(?:https?:)?//[^/]*+)?+.*?(?:\?|(?<!/v)\d)")


class Shape(NamedTuple):
    route: int
    method: str
    is_request: bool
    """Not so a label or a template, nor a write, whose body may differ each time."""
    vague: bool


class Routes:
    """Numbers the routes as they come."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._in_folder: Counter[tuple[str, str]] = Counter()
        self._shape = lru_cache(maxsize=50_000)(self._new_shape)

    def shapes(self, methods: Sequence[str], urls: Sequence[str]) -> list[Shape]:
        text = "\n".join(urls)
        if text.count("\n") >= len(urls):
            text = "\n".join(url.replace("\n", " ") for url in urls)
        folded = _PLAIN_IDS.sub("/0", _QUERY.sub("?", text) + "\n").split("\n")
        return list(map(self._shape, methods, folded))

    def _new_shape(self, method: str, url: str) -> Shape:
        folder, _, last = url.rpartition("/")
        if last != "0" and self._in_folder[method, folder] > MOST_NAMES:
            return self._shape(method, f"{folder}/0")
        name = route_name(verb := squash(method).upper(), url)
        if name not in self.numbers and len(self.numbers) >= MAX_ROUTES:
            name = OTHERS
        elif name not in self.numbers and _ONE_REQUEST.match(folder):
            self._in_folder[method, folder] += 1
        is_request = verb in ("GET", "HEAD", "") and bool(_ONE_REQUEST.fullmatch(url))
        return Shape(
            self.numbers.setdefault(name, len(self.numbers)), verb, is_request, is_vague(url)
        )

    def final_names(self) -> list[str]:
        """By number. Those that were named before their folder proved to hold ids are folded."""
        crowded = {
            route_name(squash(method).upper(), f"{folder}/0")
            for (method, folder), count in self._in_folder.items()
            if count > MOST_NAMES
        }
        folded = (name.rpartition("/")[0] + "/{id}" for name in self.numbers)
        return [
            new if new in crowded else old for old, new in zip(self.numbers, folded, strict=True)
        ]


def route_name(method: str, url: str) -> str:
    """Such as "GET shop.example/orders/{id}". A label stays as it is."""
    url, host = url.partition("?")[0].partition("#")[0].strip(), ""
    if origin := _ORIGIN.match(url):
        host, url = re.sub(r":(80|443)$", "", origin[1]), url[origin.end() :] or "/"
    name = f"{method[:16]} {host}{fold_ids(url) if url.startswith('/') else url}"
    return printable(name.strip()[:200]) or UNNAMED


def printable(text: str) -> str:
    """Control codes are spelt out, so that they cannot act on a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def is_vague(url: str) -> bool:
    """Whether it holds neither an id nor a query. /cart is a different request for every user."""
    return not _PARTICULAR.match(_VERSION.sub("", url))
