"""Everything that we read from OpenTelemetry by a private name. A missing name logs a warning."""

import sys
from functools import cache
from typing import Any

from onbudget.telemetry.logs import logger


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


def suppression_key(name: str) -> str:
    """The context key that turns instrumentations off. The API has no public name for it."""
    if (key := getattr(sys.modules["opentelemetry.context"], name, None)) is None:
        _warn(name, "Calls may be reported twice, or while instrumentation is suppressed")
    return key or name


def meters_with(metric: str) -> set[str]:
    """The names of the meters that have made `metric`. The SDK has no public list of them."""
    provider = meter_provider()
    try:
        return {
            meter.name
            for meter in tuple(provider._meters.values())
            for instrument in tuple(meter._instrument_id_instrument.values())
            if instrument.name == metric
        }
    except AttributeError as error:
        if type(provider).__module__.startswith("opentelemetry.sdk"):
            _warn(error.name, "Requests may be counted twice")
        return set()


@cache
def _warn(name: str, effect: str) -> None:
    logger.warning("This version of OpenTelemetry has no %s. %s. Upgrade onbudget.", name, effect)
