"""With the real SDK, and a real scrape."""

import asyncio
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import onbudget
from onbudget import Middleware, Policy
from onbudget.telemetry import logs
from onbudget.telemetry import metrics as our_metrics
from tests.conftest import eventually
from tests.middleware.asgi import Caller
from tests.peer import reply
from tests.telemetry.sdk import TRACE_ID


@pytest.mark.parametrize("blocking", [False, True])
async def test_a_request_its_call_and_each_attempt(sdk, peer, blocking):
    server, policy = peer(reply(503), reply()), Policy(backoff=0)
    url = server.url.replace("//", "//user:secret@") + "/stock/7?token=secret"

    async def handler(request):
        if blocking:
            with onbudget.Client(policy=policy) as client:
                client.get(url)
        else:
            async with onbudget.AsyncClient(policy=policy) as client:
                await client.get(url)
        return Response()

    app = Middleware(Starlette(routes=[Route("/orders/{id}", handler)]), rate=0.001, burst=1)
    headers = {"traceparent": f"00-{TRACE_ID}-b7ad6b7169203331-01"}
    assert [(await Caller(app, "GET", "/orders/42", headers)).status for _ in "ab"] == [200, 429]

    first, second, call = sdk.spans()
    assert first.parent.span_id == second.parent.span_id == call.context.span_id
    assert [seen.headers["traceparent"].split("-")[1:3] for seen in server.seen] == [
        [TRACE_ID, f"{span.context.span_id:016x}"] for span in (first, second)
    ]
    assert (first.attributes["error.type"], first.status.is_ok) == ("503", False)
    assert (second.attributes["http.request.resend_count"], second.kind.name) == (1, "CLIENT")
    assert first.end_time <= second.start_time

    points = sdk.points()
    served = {
        p.attributes["http.response.status_code"]: p for p in points["http.server.request.duration"]
    }
    assert served[200].attributes["http.route"] == "/orders/{id}"
    assert "http.route" not in served[429].attributes
    assert sum(point.count for point in points["http.client.request.duration"]) == 2
    assert points["onbudget.client.retries"][0].value == 1
    assert points["onbudget.client.quota"][0].value == 19
    assert points["onbudget.client.breaker_open"][0].value == 0
    assert points["onbudget.server.refusals"][0].attributes == {"reason": "rate_limited"}
    assert 0 < points["onbudget.server.budget_left"][0].sum < 10
    everything = [p.attributes for found in points.values() for p in found]
    assert not re.search(
        "secret|/42|/7", str(everything) + "".join(s.to_json() for s in sdk.spans())
    )


@pytest.mark.looptime
async def test_hedges_and_timeouts_of_a_function(sdk):
    @onbudget.retry(Policy(timeouts=[1, 1], hedge=True))
    async def query():
        await asyncio.sleep(9)

    with pytest.raises(TimeoutError):
        await query()
    *attempts, call = sdk.spans()
    assert [span.attributes["error.type"] for span in attempts] == ["timeout"] * 2
    assert dict(call.attributes) == {"onbudget.attempts": 2, "onbudget.outcome": "ladder"}


@pytest.mark.looptime
async def test_logs_say_why_and_do_not_flood(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_kinds", {})
    caplog.set_level(logging.INFO, "onbudget")

    def refuse(request):
        raise httpx2.ConnectError("refused")

    client = onbudget.AsyncClient(transport=httpx2.MockTransport(refuse))

    async def app(scope, receive, send):
        await client.get("http://user:secret@stock/items?token=secret")

    guarded = Middleware(app)
    for _ in range(600):
        await Caller(guarded)
        await asyncio.sleep(0.02)
    records = [record for record in caplog.records if record.name == "onbudget"]
    assert len(records) < 15
    assert {"attempts", "quota", "breaker"} == {
        r.limit for r in records if r.event == "call_failed"
    }
    assert max(record.suppressed for record in records) > 300
    assert "GET stock/items was stopped by the circuit breaker" in caplog.text
    assert "secret" not in caplog.text


def scrape(server):
    families = text_string_to_metric_families(httpx2.get(server.url + "/metrics", timeout=30).text)
    return [sample for family in families for sample in family.samples]


def total(server, name):
    return sum(sample.value for sample in scrape(server) if sample.name == name)


def test_a_scrape_adds_up_every_worker_living_or_dead(serve, peer):
    toml = '[server]\nmetrics = true\naccess_log = true\ndrain_delay = "20s"'
    server, pids, sent = serve("tests.serve.app:bare", toml=toml, workers=2), set(), 0

    def ask():
        nonlocal sent
        sent += 1
        pids.add(httpx2.get(server.url + "/sleep?token=secret", timeout=30).json()["pid"])

    ask()
    first = next(iter(pids))
    os.kill(first, signal.SIGSTOP)  # So that the other must answer.
    ask()
    assert len(pids) == 2
    os.kill(first, signal.SIGCONT)
    count = "http_server_request_duration_seconds_count"
    eventually(lambda: total(server, count) == sent)
    os.kill(first, signal.SIGKILL)
    server.ready(workers=3)
    for _ in range(4):
        ask()
    eventually(lambda: total(server, count) == sent)
    assert {s.labels["http_route"] for s in scrape(server) if s.name == count} == {"/sleep"}

    httpx2.get(f"{server.url}/fan_out?to={peer().url}", timeout=30)
    assert total(server, "onbudget_server_draining") == 0
    server.signal()
    eventually(lambda: total(server, "onbudget_server_draining") == 1)

    line = json.loads(re.search(r"\{.*", server.log)[0])
    assert (line["path"], line["status"], "secret" in server.log) == ("/sleep", 200, False)
    # The queries in the manual use names that a scrape really has.
    httpx2.get(server.url + "/sleep", headers={"Request-Timeout-Ms": "0"}, timeout=30)
    page = (Path(__file__).parent.parent.parent / "docs" / "telemetry.md").read_text()
    named = set(re.findall(r"\b(?:http_[sc]|onbudget_)\w+(?=[\[{) ])", page))
    eventually(lambda: len(named) > 5 and named <= {sample.name for sample in scrape(server)})
    assert all(
        metric.name in page
        for metric in vars(our_metrics).values()
        if type(metric) is our_metrics.Metric
    )


def test_unused_telemetry_is_not_even_imported():
    program = "import onbudget, sys; onbudget.retry(int.__call__)(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "onbudget.retries.decorator" in loaded
    assert not re.search("opentelemetry|prometheus", loaded)
