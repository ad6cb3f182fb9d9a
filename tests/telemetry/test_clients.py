"""Our clients in an app that has turned on OpenTelemetry's own instrumentation."""

import aiohttp
import httpx2
import pytest
import requests
from opentelemetry import baggage, context, propagate
from opentelemetry.instrumentation.aiohttp_client import AioHttpClientInstrumentor
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.instrumentation.httpx import HTTPX2ClientInstrumentor
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.instrumentation.urllib3 import URLLib3Instrumentor
from opentelemetry.instrumentation.utils import (
    suppress_http_instrumentation,
    suppress_instrumentation,
)
from starlette.responses import Response

import onbudget
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from tests.peer import reply, reset
from tests.telemetry.sdk import TRACE_ID, TRACED

ATTEMPTS = "http.client.request.duration"
ALL = (
    AioHttpClientInstrumentor,
    HTTPX2ClientInstrumentor,
    RequestsInstrumentor,
    URLLib3Instrumentor,
)


@pytest.fixture
def instrument(sdk):
    started = []

    def start(*kinds):
        for kind in kinds or ALL:
            kind().instrument()
            started.append(kind())

    yield start
    for each in started:
        each.uninstrument()


def assert_each_attempt_has_its_span(sdk, server):
    assert [seen.headers.get_all("traceparent")[-1].split("-")[2] for seen in server.seen] == [
        f"{span.context.span_id:016x}" for span in sdk.spans("CLIENT")
    ]


@pytest.mark.parametrize("first", [True, False], ids=["before", "after"])
async def test_each_attempt_is_reported_once(sdk, instrument, connect, peer, first):
    server = peer(reset, reply(503), reply(302, Location="/there"), reply())
    if first:
        instrument()
    client = connect()
    if not first:
        instrument()
    await client("GET", server.url + "/stock/7")
    assert_each_attempt_has_its_span(sdk, server)
    spans = [span.attributes for span in sdk.spans("CLIENT")]
    assert [span.get("http.request.resend_count") for span in spans] == [None, 1, 2, None]
    assert [span["url.template"] for span in spans] == [*["/stock/{id}"] * 3, "/there"]
    assert sdk.counts(ATTEMPTS) == {None: 1, 503: 1, 302: 1, 200: 1}
    assert "http.client.duration" not in sdk.points()


async def test_one_instrumented_client(sdk, peer):
    server = peer(reply(503), reply())
    async with onbudget.AsyncClient(policy=onbudget.Policy(backoff=0)) as client:
        HTTPX2ClientInstrumentor.instrument_client(client)
        await client.get(server.url)
    assert_each_attempt_has_its_span(sdk, server)
    assert sdk.counts(ATTEMPTS) == {503: 1, 200: 1}


def test_urllib3_alone_and_other_clients_keep_their_spans(sdk, instrument, peer):
    server = peer()
    instrument(URLLib3Instrumentor)
    with Session() as session:
        session.get(server.url)
    requests.get(server.url)
    assert_each_attempt_has_its_span(sdk, server)
    assert sdk.counts(ATTEMPTS) == {200: 2}


async def test_the_old_names_go_on(sdk, old_conventions, instrument, connect, peer):
    server = peer(reply(503), reply())
    instrument()
    await connect()("GET", server.url)
    assert sdk.counts("http.client.duration", "http.status_code") == {503: 1, 200: 1}
    assert sdk.counts(ATTEMPTS) == {503: 1, 200: 1}
    assert [span.attributes["http.status_code"] for span in sdk.spans("CLIENT")] == [503, 200]


async def test_with_metrics_alone_the_trace_is_passed_on(
    sdk, metrics_only, instrument, connect, peer
):
    server = peer()
    instrument()
    token = context.attach(propagate.extract(TRACED))
    try:
        await connect()("GET", server.url)
    finally:
        context.detach(token)
    assert TRACE_ID in server.seen[0].headers["traceparent"]
    assert sdk.counts(ATTEMPTS) == {200: 1}


@pytest.mark.parametrize("suppress", [suppress_instrumentation, suppress_http_instrumentation])
async def test_a_suppressed_call_is_not_reported(sdk, instrument, connect, peer, suppress):
    instrument()
    with suppress():
        await connect()("GET", peer().url)
    assert not sdk.spans()
    assert not sdk.counts(ATTEMPTS)


async def test_a_middlewares_own_call_keeps_its_span(sdk, instrument, peer):
    instrument()
    tokens = peer(reply(201))

    async def sign(request, handler):
        async with aiohttp.ClientSession() as plain:
            await plain.post(tokens.url)
        return await handler(request)

    async with ClientSession(middlewares=[sign]) as session:
        await session.get(peer().url)
    assert sdk.counts(ATTEMPTS) == {201: 1, 200: 1}


async def test_an_app_in_this_process_is_still_observed(sdk, instrument):
    instrument()
    transport = httpx2.ASGITransport(OpenTelemetryMiddleware(Response()))
    await onbudget.AsyncClient(transport=transport).get("http://shop/")
    assert sdk.counts() == sdk.counts(ATTEMPTS) == {200: 1}


async def test_baggage_on_the_request_is_kept(sdk, connect, peer):
    server = peer(reply(503), reply())
    token = context.attach(baggage.set_baggage("plan", "free", baggage.set_baggage("tenant", "a")))
    try:
        await connect()("GET", server.url, headers={"Baggage": "sentry-release=3, plan=paid"})
    finally:
        context.detach(token)
    assert [sorted(seen.headers["baggage"].split(",")) for seen in server.seen] == [
        ["plan=paid", "sentry-release=3", "tenant=a"]
    ] * 2
