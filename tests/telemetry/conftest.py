import pytest
from opentelemetry import metrics, trace
from opentelemetry.instrumentation._semconv import _OpenTelemetrySemanticConventionStability
from opentelemetry.util._once import Once

from tests.client.conftest import connect  # noqa: F401
from tests.telemetry.sdk import Sdk


@pytest.fixture
def sdk(monkeypatch):
    """Set the providers as an app does. They can be set only once, so the test undoes that."""
    for api, name in ((trace, "_TRACER_PROVIDER"), (metrics._internal, "_METER_PROVIDER")):
        monkeypatch.setattr(api, name, None)
        monkeypatch.setattr(api, name + "_SET_ONCE", Once())
    monkeypatch.setattr(
        metrics._internal, "_PROXY_METER_PROVIDER", metrics._internal._ProxyMeterProvider()
    )
    monkeypatch.setattr(_OpenTelemetrySemanticConventionStability, "_initialized", False)
    monkeypatch.setenv("OTEL_SEMCONV_STABILITY_OPT_IN", "http")
    sdk = Sdk()
    trace.set_tracer_provider(sdk.tracing)
    metrics.set_meter_provider(sdk.metering)
    return sdk


@pytest.fixture
def old_conventions(sdk, monkeypatch):
    monkeypatch.delenv("OTEL_SEMCONV_STABILITY_OPT_IN")


@pytest.fixture
def metrics_only(sdk, monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
