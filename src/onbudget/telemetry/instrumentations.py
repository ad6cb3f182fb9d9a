"""Share the work with the app's own instrumentation, so that nothing is reported twice.

A client's instrumentation does not know about attempts: for requests and aiohttp it sees only the
whole call. So we suppress it and report in its place. A server's instrumentation keeps working,
and we count only the requests that it does not count.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from onbudget.telemetry.metrics import SERVER_DURATION
from onbudget.telemetry.providers import has_provider, meters_with, suppression_key

FASTAPI_RECORD = "fastapi.telemetry"
"""In the ASGI scope while FastAPI's own telemetry observes a request. `None` if it is excluded."""

_ALL_KEY, _HTTP_KEY = "_SUPPRESS_INSTRUMENTATION_KEY", "_SUPPRESS_HTTP_INSTRUMENTATION_KEY"
_BY_US = object()
"""The value of the suppression key when we have set it. An instrumentation reads it as true."""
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
    token = context.attach(context.set_value(suppression_key(_HTTP_KEY), value))
    try:
        yield
    finally:
        context.detach(token)


def is_suppressed() -> bool:
    """Whether the app has turned reporting off here, as an exporter does for its own calls."""
    if not has_provider():
        return False
    from opentelemetry import context

    keys = suppression_key(_ALL_KEY), suppression_key(_HTTP_KEY)
    return any(value and value is not _BY_US for value in map(context.get_value, keys))


def uses_old_conventions() -> bool:
    """Whether instrumentations use the names from before the stable HTTP conventions (default)."""
    chosen = {word.strip() for word in os.getenv("OTEL_SEMCONV_STABILITY_OPT_IN", "").split(",")}
    return "http/dup" in chosen or "http" not in chosen


def server_meters() -> set[str]:
    """The names of the server instrumentations that are on and use the same metric as we do."""
    return meters_with(SERVER_DURATION.name) - {"onbudget"}


def correct_fastapis_status(scope: Mapping[str, Any], status: int) -> None:
    """Make FastAPI report the `status` that the caller got, even if the handler answers later."""
    record: Any = scope.get(FASTAPI_RECORD)
    if getattr(record, "status_code", status) != status and hasattr(record, "__dict__"):
        record.__class__ = _with_fixed_status(record.__class__, status)


@cache
def _with_fixed_status(kind: type, status: int) -> Any:
    fixed = property(lambda _: status, lambda _, __: None)
    return type(kind.__name__, (kind,), {"status_code": fixed})
