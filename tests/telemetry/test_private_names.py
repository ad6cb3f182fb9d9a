"""If a library drops a private name that we use, the user is told, and telemetry is not lost."""

import importlib
import sys
from types import SimpleNamespace

import httpx2
import prometheus_client.mmap_dict
import pytest
from opentelemetry import context, metrics, trace

import onbudget
from onbudget.telemetry import instrumentations


@pytest.fixture(autouse=True)
def warn_again():
    instrumentations._warn.cache_clear()


def call():
    transport = httpx2.MockTransport(lambda request: httpx2.Response(200))
    return onbudget.Client(transport=transport).get("http://stock/")


class Without:
    """A module that has lost one name. Its own functions still find it."""

    def __init__(self, module, name):
        self._module, self._name = module, name

    def __getattr__(self, name):
        if name == self._name:
            raise AttributeError(name)
        return getattr(self._module, name)


def test_the_public_getters_take_over_from_the_private_providers(sdk, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "opentelemetry.trace", Without(trace, "_TRACER_PROVIDER"))
    monkeypatch.setitem(sys.modules, "opentelemetry.metrics", Without(metrics, "_internal"))
    call()
    assert len(sdk.spans("CLIENT")) == 1
    assert sdk.counts("http.client.request.duration") == {200: 1}
    assert caplog.text.count("has no _TRACER_PROVIDER") == 1
    assert caplog.text.count("has no _METER_PROVIDER") == 1
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(metrics._internal, "_METER_PROVIDER", None)
    assert not instrumentations.has_provider()


def test_a_module_that_is_still_being_imported_has_no_provider(monkeypatch, caplog):
    for name in ("trace", "metrics"):
        monkeypatch.setitem(sys.modules, f"opentelemetry.{name}", SimpleNamespace())
    assert not instrumentations.has_provider() and not caplog.records


@pytest.mark.parametrize("kind", ["", "_HTTP"])
def test_a_missing_suppression_key_is_logged(sdk, monkeypatch, caplog, kind):
    monkeypatch.delattr(context, name := f"_SUPPRESS{kind}_INSTRUMENTATION_KEY")
    call()
    assert len(sdk.spans("CLIENT")) == 1 and f"has no {name}" in caplog.text


def test_a_missing_list_of_instruments_is_logged(sdk, monkeypatch, caplog):
    meter = sdk.metering.get_meter("asgi")
    meter.create_histogram("http.server.request.duration")
    assert instrumentations.server_meters() == {"asgi"} and not caplog.records
    monkeypatch.delattr(meter, "_instrument_id_instrument")
    assert instrumentations.server_meters() == set()
    assert "has no _instrument_id_instrument. Requests may be counted twice" in caplog.text


def test_a_missing_name_in_prometheus_client_is_a_clear_error(monkeypatch):
    monkeypatch.delattr(prometheus_client.mmap_dict, "mmap_key")
    monkeypatch.delitem(sys.modules, "onbudget.telemetry.prometheus", raising=False)
    with pytest.raises(ImportError, match=r"prometheus-client [\d.]+, which has no .*mmap_key"):
        importlib.import_module("onbudget.telemetry.prometheus")
