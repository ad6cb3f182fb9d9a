"""stripe: its backoff and its errors. It waits in one of the HTTP libraries."""

from typing import Any

from stripe import APIConnectionError, HTTPClient, StripeError

from onbudget.deadlines.patching import Patches
from onbudget.integrations.web.calls import check_pause
from onbudget.integrations.web.errors import translating
from onbudget.private_names import require

_LOOP = "_request_with_retries_internal"


def install(patches: Patches) -> None:
    require("stripe", (HTTPClient, f"_sleep_time_seconds {_LOOP} {_LOOP}_async"))
    patches.wrap(HTTPClient, "_sleep_time_seconds", _plan_pause)
    patches.wrap(HTTPClient, _LOOP, _call)
    patches.wrap(HTTPClient, f"{_LOOP}_async", _call_async)


def _plan_pause(plan: Any, /, *args: Any, **kwargs: Any) -> Any:
    check_pause(seconds := plan(*args, **kwargs))
    return seconds


def _native(cut: Exception) -> Exception:
    error: Any = APIConnectionError
    return error(cut.args[0])  # type: ignore[no-any-return]


def _call(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with translating(StripeError, _native):
        return call(*args, **kwargs)


async def _call_async(call: Any, /, *args: Any, **kwargs: Any) -> Any:
    with translating(StripeError, _native):
        return await call(*args, **kwargs)
