"""Find out, cheaply, whether the app has set up OpenTelemetry.

The public getters would import the API for programs that never use it, and then read the
environment on each call until a provider is set. So we look where they would find it.
"""

import sys
from typing import Any


def tracer_provider() -> Any:
    api = sys.modules.get("opentelemetry.trace")
    return api and getattr(api, "_TRACER_PROVIDER", None)


def meter_provider() -> Any:
    api = sys.modules.get("opentelemetry.metrics._internal")
    return api and getattr(api, "_METER_PROVIDER", None)


def has_provider() -> bool:
    """Whether the app has set OpenTelemetry up, for traces or for metrics."""
    return bool(tracer_provider() or meter_provider())
