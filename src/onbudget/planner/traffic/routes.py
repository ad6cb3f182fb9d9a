"""Name the route of each request, and tell a URL that is one request from a label for many."""

import re
from collections.abc import Sequence

from onbudget.core.attempt_record import fold_ids

MAX_ROUTES = 2000
OTHERS = "(other routes)"
UNNAMED = "(no route)"

_QUERY = re.compile(r"[?#].*")
_ORIGIN = re.compile(r"(?:[a-zA-Z]{2,8}:)?//(?:[^/]*@)?([^/]*)")
# A quick pass over a whole batch, so that most URLs share a few shapes and `fold_ids` runs seldom.
_PLAIN_IDS = re.compile(r"/(?<!//)(?:\d++|[0-9a-fA-F-]{16,}+)(?=[/\n])")
_ONE_REQUEST = re.compile(r"(?:https?:)?/(?!.*(?:[{*<]|/:|%7B))\S*")
_PARTICULAR = re.compile(r"(?:(?:https?:)?//[^/]*+)?+.*?(?:\?.|(?<!/v)\d)")


class Routes:
    """Numbers the routes as they come. Users' text is made printable here, once, for all outputs."""

    def __init__(self) -> None:
        self.numbers: dict[str, int] = {}
        self._shapes: dict[tuple[str, str], int] = {}

    def number(self, methods: Sequence[str], urls: Sequence[str]) -> list[int]:
        text = "\n".join(urls)
        if text.count("\n") >= len(urls):
            text = "\n".join(url.replace("\n", " ") for url in urls)
        shapes = _PLAIN_IDS.sub("/0", _QUERY.sub("", text) + "\n").split("\n")
        if len(self._shapes) > 50_000:
            self._shapes.clear()
        known = self._shapes
        return [
            known[each] if each in known else self._add(*each)
            for each in zip(methods, shapes, strict=False)
        ]

    def _add(self, method: str, shape: str) -> int:
        name = route_name(method, shape)
        if name not in self.numbers and len(self.numbers) >= MAX_ROUTES:
            name = OTHERS
        number = self._shapes[method, shape] = self.numbers.setdefault(name, len(self.numbers))
        return number


def route_name(method: str, url: str) -> str:
    """Such as "GET shop.example/orders/{id}". A label stays as it is."""
    url, host = url.strip(), ""
    if origin := _ORIGIN.match(url):
        host, url = re.sub(r":(80|443)$", "", origin[1]), url[origin.end() :] or "/"
    name = f"{method.strip().upper()[:16]} {host}{fold_ids(url) if url.startswith('/') else url}"
    return printable(name.strip()[:200]) or UNNAMED


def printable(text: str) -> str:
    """Control codes are spelt out, so that they cannot act on a terminal."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    )


def is_one_request(method: str, url: str) -> bool:
    """Not so a label or a template, nor a write, whose body may differ each time."""
    return method.strip().upper() in ("GET", "HEAD", "") and bool(_ONE_REQUEST.fullmatch(url))


def is_particular(url: str) -> bool:
    """Whether it holds an id or a query. /cart is a different request for every user."""
    return bool(_PARTICULAR.match(url))
