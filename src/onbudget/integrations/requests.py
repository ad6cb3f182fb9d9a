"""requests. It waits in urllib3, and wraps the errors from there."""

from collections.abc import Iterator
from typing import Any

from requests import ReadTimeout, RequestException, Response
from requests.adapters import HTTPAdapter

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web.errors import translating


def install(patches: Patches) -> None:
    patches.wrap(HTTPAdapter, "send", _send)
    patches.wrap(Response, "iter_content", _iterate, always=True)  # It is lazy.


def _translating(request: Any) -> translating:
    return translating(RequestException, lambda _: ReadTimeout(request=request))


def _send(send: Any, adapter: Any, /, request: Any, *args: Any, **kwargs: Any) -> Any:
    with _translating(request):
        return send(adapter, request, *args, **kwargs)


def _iterate(iterate: Any, response: Response, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    chunks = iterate(response, *args, **kwargs)  # This checks the arguments at once.

    def translated() -> Iterator[Any]:
        with _translating(getattr(response, "request", None)):
            yield from chunks

    return translated()
