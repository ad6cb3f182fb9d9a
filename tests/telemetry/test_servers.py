"""The middleware in and around apps that have telemetry of their own."""

import asyncio
import contextvars
import socket
import sys

import httpx2
import pytest
from fastapi import FastAPI
from opentelemetry import baggage, trace
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.instrumentation.fastapi import FastAPIInstrumentor
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route

import onbudget
from onbudget import Middleware
from tests.conftest import eventually
from tests.middleware.asgi import Caller
from tests.telemetry.sdk import CALLERS_SPAN, TRACE_ID, TRACED

LIMITS = {"budget": 1, "routes": {"/scarce": {"rate": 0.001, "burst": 1}}}


async def handler(request: Request):
    name = request.path_params["name"]
    if name == "slow":
        await asyncio.sleep(2)

    def dependency(sent):
        if name == "broken":
            raise httpx2.ConnectError("refused")
        return httpx2.Response(200, json=dict(sent.headers))

    client = onbudget.AsyncClient(transport=httpx2.MockTransport(dependency))
    return JSONResponse([(await client.get("http://stock/")).json() for _ in range(2)])


def build(kind, place, **limits):
    if kind.startswith("fastapi"):
        app = FastAPI(telemetry={"metrics": kind != "fastapi without metrics"})
        app.api_route("/{name}", methods=["GET", "POST"])(handler)
    else:
        app = Starlette(routes=[Route("/{name}", handler, methods=["GET", "POST"])])
    if place != "around":
        app.add_middleware(Middleware, **LIMITS | limits)
    if kind == "fastapi instrumentor":
        FastAPIInstrumentor.instrument_app(app)
    elif kind == "asgi":
        app = OpenTelemetryMiddleware(app)
    if place == "both":
        return Middleware(app, idempotency=False)
    return Middleware(app, **LIMITS | limits) if place == "around" else app


INSTRUMENTED = ["fastapi", "fastapi without metrics", "fastapi instrumentor", "asgi"]
everywhere = pytest.mark.parametrize("place", ["inside", "around", "both"])


@everywhere
@pytest.mark.parametrize("kind", [*INSTRUMENTED, "plain"])
@pytest.mark.parametrize("setting", ["sdk", "old_conventions", "metrics_only"])
async def test_answers_refusals_and_replays_are_counted_once(sdk, request, setting, kind, place):
    request.getfixturevalue(setting)
    app, key = build(kind, place, budget=30), {"Idempotency-Key": "k"}
    calls = [
        *[("GET", "/scarce")] * 2,
        *[("POST", "/order", key)] * 2,
        ("POST", "/other", key),
        ("GET", "/late", {"Request-Timeout-Ms": "0"}),
        ("GET", "/no/such"),
    ]
    statuses = [(await Caller(app, *call)).status for call in calls]
    assert statuses == [200, 429, 200, 200, 422, 504, 404]
    assert sdk.counts() == {200: 3, 429: 1, 422: 1, 504: 1, 404: 1}


@everywhere
@pytest.mark.looptime
@pytest.mark.parametrize("kind", ["fastapi", "plain"])
@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/slow", 504), ("POST", "/slow", 504), ("GET", "/broken", 502)],
)
async def test_the_status_is_the_one_that_the_caller_got(sdk, kind, place, method, path, status):
    assert (await Caller(build(kind, place), method, path)).status == status
    assert sdk.counts() == {status: 1}
    for span in sdk.spans("SERVER"):
        assert (span.attributes["http.response.status_code"], span.status.is_ok) == (status, False)


@everywhere
@pytest.mark.looptime
@pytest.mark.parametrize("kind", [*INSTRUMENTED, "plain"])
@pytest.mark.parametrize("leaves", [True, False])
async def test_a_cancelled_request_is_counted_once_in_one_trace(sdk, kind, place, leaves):
    caller = Caller(build(kind, place), "GET", "/slow", TRACED)
    await asyncio.sleep(0.5)
    if leaves:
        caller.leave()
    await caller
    assert sdk.counts() == {499 if leaves else 504: 1}
    assert {f"{span.context.trace_id:032x}" for span in sdk.spans()} <= {TRACE_ID}


async def test_fastapi_counts_only_its_own_part_of_an_app(sdk):
    app = Middleware(Starlette(routes=[Mount("/api", FastAPI()), Route("/", Response())]))
    assert [(await Caller(app, path=path)).status for path in ("/api/x", "/")] == [404, 200]
    assert sdk.counts() == {404: 1, 200: 1}


@everywhere
@pytest.mark.parametrize("kind", [*INSTRUMENTED, "plain"])
async def test_calls_are_under_the_server_span_in_the_callers_trace(sdk, kind, place):
    sent = (await Caller(build(kind, place), "GET", "/a", TRACED | {"baggage": "a=1"})).json()
    assert {(each["traceparent"][3:35], each["baggage"]) for each in sent} == {(TRACE_ID, "a=1")}
    parents = [f"{span.parent.span_id:016x}" for span in sdk.spans("SERVER")]
    assert parents == ([] if kind == "plain" else [CALLERS_SPAN])


@everywhere
@pytest.mark.parametrize("kind", INSTRUMENTED)
async def test_an_unsampled_trace_stays_one_unsampled_trace(sdk, kind, place):
    sdk.tracing.sampler = ParentBased(ALWAYS_OFF, local_parent_sampled=ALWAYS_ON)
    sent = (await Caller(build(kind, place), "GET", "/a")).json()
    assert len({each["traceparent"].split("-")[1] for each in sent}) == 1
    assert not sdk.spans()


@pytest.mark.parametrize("instrumentation_loaded", [True, False])
async def test_a_context_left_by_the_last_request_is_not_joined(
    sdk, monkeypatch, instrumentation_loaded
):
    if not instrumentation_loaded:
        for name in ("asgi", "wsgi"):
            monkeypatch.delitem(sys.modules, f"opentelemetry.instrumentation.{name}", raising=False)
    contexts, seen = [], []

    async def app(scope, receive, send):
        contexts.append(contextvars.copy_context())
        seen.append((trace.get_current_span().get_span_context().trace_id, dict(baggage.get_all())))
        await Response()(scope, receive, send)

    guarded = Middleware(app)
    await Caller(guarded, headers=TRACED | {"baggage": "a=1", "Baggage": "b=2"})
    await contexts[0].run(Caller, guarded)
    joined = 0 if instrumentation_loaded else int(TRACE_ID, 16)
    assert seen == [(joined, {"a": "1", "b": "2"}), (0, {})]


@pytest.mark.parametrize("name", ["flask_app", "django_wsgi", "django_asgi"])
def test_under_serve(serve, name):
    toml = '[routes."/scarce"]\nrate = 0.001\nburst = 1\n[routes."/slow"]\nbudget = "200ms"'
    env = {"OTEL_SEMCONV_STABILITY_OPT_IN": "http"}
    server = serve(f"tests.telemetry.apps:{name}", "--factory", toml=toml, env=env)
    with httpx2.Client(base_url=server.url, headers=TRACED, timeout=30) as client:
        paths = ("/scarce", "/scarce", "/slow")
        assert [client.get(path).status_code for path in paths] == [200, 429, 504]
        if name == "django_asgi":  # Django itself cancels the view of a caller that leaves.
            with socket.create_connection(("127.0.0.1", server.port)) as caller:
                head = f"Host: shop\r\ntraceparent: {TRACED['traceparent']}\r\n\r\n"
                caller.sendall(f"GET /endless HTTP/1.1\r\n{head}".encode())
                # If the caller leaves before this, Django may let the view run to its end.
                server.says("The view of endless has started")
            paths += ("/endless",)

        def report():
            found = client.get("/report").raise_for_status().json()
            return sum(found["counts"].values()) >= len(paths) and found

        found = eventually(report)
    assert sum(found["counts"].values()) == len(paths)
    assert found["counts"]["429"] == 1
    assert set(found["parents"]) == {CALLERS_SPAN}
