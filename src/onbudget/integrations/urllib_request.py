"""urllib.request. It waits in http.client, and wraps some of the errors from there."""

from typing import Any
from urllib.error import URLError
from urllib.request import AbstractHTTPHandler

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web.errors import translating


def install(patches: Patches) -> None:
    patches.wrap(AbstractHTTPHandler, "do_open", _open)


def _open(do_open: Any, /, *args: Any, **kwargs: Any) -> Any:
    with translating(URLError, URLError):
        return do_open(*args, **kwargs)
