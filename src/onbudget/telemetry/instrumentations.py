"""Find the app's OpenTelemetry, and share the work with it, so that nothing is reported twice.

A client's instrumentation does not know about attempts: for requests and aiohttp it sees only the
whole call. So we suppress it and report in its place. A server's instrumentation keeps working,
and we count only the requests that it does not count.

Every private name that we read from OpenTelemetry is here. A missing one logs a warning.
"""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

from onbudget.telemetry.logs import logger

SERVER_DURATION_NAME = "http.server.request.duration"
FASTAPI_RECORD = "fastapi.telemetry"
"""In the ASGI scope while FastAPI's own telemetry observes a request. `None` if it is excluded."""

_ALL_KEY, _HTTP_KEY = "_SUPPRESS_INSTRUMENTATION_KEY", "_SUPPRESS_HTTP_INSTRUMENTATION_KEY"
_BY_US = object()
"""The value of the suppression key when we have set it. An instrumentation reads it as true."""
_NOTHING = nullcontext()


# These two run for every call and request. The public getters would import the API into programs
# that never use it, and would read the environment each time until a provider is set.
def tracer_provider() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    try:
        return api and api._TRACER_PROVIDER
    except AttributeError:
        return _from_public_getter(api, "get_tracer_provider", "_TRACER_PROVIDER")


def meter_provider() -> Any:
    api = sys.modules.get("opentelemetry.metrics")
    try:
        return api and api._internal._METER_PROVIDER
    except AttributeError:
        return _from_public_getter(api, "get_meter_provider", "_METER_PROVIDER")


def has_provider() -> bool:
    """Whether the app has set OpenTelemetry up, for traces or for metrics."""
    return bool(tracer_provider() or meter_provider())


def _from_public_getter(api: object, getter: str, missing: str) -> Any:
    if not hasattr(api, getter):
        return None  # The module is still being imported.
    _warn(missing, "Telemetry still works, but each call is a little slower")
    provider = getattr(api, getter)()
    return None if "Proxy" in type(provider).__name__ else provider


def _key(name: str) -> str:
    """The context key that turns instrumentations off. The API has no public name for it."""
    if (key := getattr(sys.modules["opentelemetry.context"], name, None)) is None:
        _warn(name, "Calls may be reported twice, or while instrumentation is suppressed")
    return key or name


@cache
def _warn(name: str, effect: str) -> None:
    logger.warning("This version of OpenTelemetry has no %s. %s. Upgrade onbudget.", name, effect)


def is_replaced(modules: tuple[str, ...]) -> bool:
    """Whether we report in place of a client's instrumentation, which is in one of `modules`."""
    return not sys.modules.keys().isdisjoint(modules) and has_provider()


def suppressing(needed: bool = True) -> AbstractContextManager[None]:
    """A block in which HTTP instrumentations report nothing, if that is `needed`."""
    return with_value(_key(_HTTP_KEY), _BY_US) if needed and not is_suppressed() else _NOTHING


def not_suppressing() -> AbstractContextManager[None]:
    """Undo `suppressing` for a block that runs the user's code, which may make other calls."""
    return _NOTHING if is_suppressed() else with_value(_key(_HTTP_KEY), False)


@contextmanager
def with_value(key: str, value: object, base: Any = None) -> Iterator[None]:
    """Run a block in the context `base`, or in the current one, with one value set."""
    from opentelemetry import context

    token = context.attach(context.set_value(key, value, base))
    try:
        yield
    finally:
        context.detach(token)


def is_suppressed() -> bool:
    """Whether the app has turned reporting off here, as an exporter does for its own calls."""
    if not has_provider():
        return False
    from opentelemetry import context

    keys = _key(_ALL_KEY), _key(_HTTP_KEY)
    return any(value and value is not _BY_US for value in map(context.get_value, keys))


def is_exporting() -> bool:
    """Whether all reporting is off here, which is how the SDK runs an exporter."""
    get_value = getattr(sys.modules.get("opentelemetry.context"), "get_value", None)
    return get_value is not None and bool(get_value(_key(_ALL_KEY)))


def uses_old_conventions() -> bool:
    """Whether instrumentations use the names from before the stable HTTP conventions (default)."""
    chosen = {word.strip() for word in os.getenv("OTEL_SEMCONV_STABILITY_OPT_IN", "").split(",")}
    return "http/dup" in chosen or "http" not in chosen


def server_meters() -> set[str]:
    """The names of the server instrumentations that are on and use the same metric as we do.
    The SDK has no public list of them."""
    provider = meter_provider()
    try:
        return {
            meter.name
            for meter in tuple(provider._meters.values())
            for instrument in tuple(meter._instrument_id_instrument.values())
            if instrument.name == SERVER_DURATION_NAME and meter.name != "onbudget"
        }
    except AttributeError as error:
        if type(provider).__module__.startswith("opentelemetry.sdk"):
            _warn(error.name, "Requests may be counted twice")
        return set()


def correct_fastapis_status(scope: Mapping[str, Any], status: int) -> None:
    """Make FastAPI report the `status` that the caller got, even if the handler answers later."""
    record: Any = scope.get(FASTAPI_RECORD)
    if getattr(record, "status_code", status) != status and hasattr(record, "__dict__"):
        record.__class__ = _with_fixed_status(record.__class__, status)


@cache
def _with_fixed_status(kind: type, status: int) -> Any:
    fixed = property(lambda _: status, lambda _, __: None)
    return type(kind.__name__, (kind,), {"status_code": fixed})
