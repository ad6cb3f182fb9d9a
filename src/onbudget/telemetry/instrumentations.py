"""Share the work with the app's own instrumentation, so that nothing is reported twice.

A client's instrumentation does not know of attempts: for requests and aiohttp it sees only the
whole call. So we suppress it and report in its place. A server's instrumentation keeps its job,
and we count only the requests that it does not.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from onbudget.telemetry.metrics import SERVER_DURATION
from onbudget.telemetry.providers import has_provider, meter_provider

FASTAPI_RECORD = "fastapi.telemetry"
"""In the ASGI scope while FastAPI's own telemetry observes a request. `None` if it is excluded."""

_BY_US = object()
"""The value of the suppression key when we have set it. To an instrumentation it is just true."""
_NOTHING = nullcontext()


def is_replaced(modules: tuple[str, ...]) -> bool:
    """Whether we report in place of a client's instrumentation, which is in one of `modules`."""
    for module in modules:
        if module in sys.modules:
            return has_provider()
    return False


def suppressing(needed: bool = True) -> AbstractContextManager[None]:
    """A block in which HTTP instrumentations report nothing, if that is `needed`."""
    return _suppression(_BY_US) if needed else _NOTHING


def not_suppressing() -> AbstractContextManager[None]:
    """Undo `suppressing` for a block that runs the user's code, which may make other calls."""
    return _suppression(False)


@contextmanager
def _suppression(value: object) -> Iterator[None]:
    from opentelemetry import context

    if is_suppressed():
        yield
        return
    token = context.attach(context.set_value(context._SUPPRESS_HTTP_INSTRUMENTATION_KEY, value))
    try:
        yield
    finally:
        context.detach(token)


def is_suppressed() -> bool:
    """Whether the app wants no HTTP call reported here. An exporter asks that for its own calls."""
    if not has_provider():
        return False
    from opentelemetry import context

    keys = context._SUPPRESS_INSTRUMENTATION_KEY, context._SUPPRESS_HTTP_INSTRUMENTATION_KEY
    return any(value and value is not _BY_US for value in map(context.get_value, keys))


def uses_old_conventions() -> bool:
    """Whether instrumentations report under the names from before the HTTP conventions were
    stable. They do unless told otherwise."""
    chosen = {word.strip() for word in os.getenv("OTEL_SEMCONV_STABILITY_OPT_IN", "").split(",")}
    return "http/dup" in chosen or "http" not in chosen


def server_meters() -> set[str]:
    """The names of the other meters that have made `http.server.request.duration`.

    That shows both that an instrumentation is on and that it uses this name. The SDK has no public
    way to list instruments.
    """
    return {
        meter.name
        for meter in tuple(getattr(meter_provider(), "_meters", {}).values())
        if meter.name != "onbudget"
        for instrument in tuple(getattr(meter, "_instrument_id_instrument", {}).values())
        if instrument.name == SERVER_DURATION.name
    }


def correct_fastapis_status(scope: Mapping[str, Any], status: int) -> None:
    """Have FastAPI report the `status` that the caller got, whatever the handler answers later."""
    record: Any = scope.get(FASTAPI_RECORD)
    if getattr(record, "status_code", status) != status and hasattr(record, "__dict__"):
        record.__class__ = _with_fixed_status(record.__class__, status)


@cache
def _with_fixed_status(kind: type, status: int) -> Any:
    fixed = property(lambda _: status, lambda _, __: None)
    return type(kind.__name__, (kind,), {"status_code": fixed})
