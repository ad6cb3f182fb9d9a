"""A route's settings apply to the requests that the app routes there."""

import asyncio

import pytest
from fastapi import FastAPI, WebSocket
from fastapi.testclient import TestClient
from flask import Flask
from litestar import Litestar, post
from starlette.testclient import WebSocketDenialResponse

import onbudget
from onbudget import ConfigError, Middleware
from onbudget.serve.wsgi.bridge import Bridge
from tests.middleware.asgi import Caller

ONCE = {"POST /login": {"rate": 0.001, "burst": 1}}


async def twice(app, path, **more):
    return [(await Caller(app, "POST", path, **more)).status for _ in range(2)]


def on_fastapi(**options):
    app = FastAPI(**options)
    app.post("/login", status_code=201)(lambda: None)
    return app


def on_litestar():
    @post("/login")
    async def login() -> None:
        return None

    return Litestar([login])


def on_flask():
    app = Flask(__name__)
    app.post("/login")(lambda: ("", 201))
    return Bridge(app)


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
@pytest.mark.parametrize("path", ["/api/login", "/login"])
async def test_a_prefix_of_the_apps_own_or_of_the_servers(path):
    inside = on_fastapi(root_path="/api")
    inside.add_middleware(Middleware, routes=ONCE)
    assert await twice(inside, path) == [201, 429]
    assert await twice(Middleware(on_fastapi(root_path="/api"), routes=ONCE), path) == [201, 429]
    assert await twice(Middleware(on_fastapi(), routes=ONCE), path, root_path="/api") == [201, 429]


@pytest.mark.filterwarnings("ignore:The `root_path` parameter")
@pytest.mark.parametrize("kept_in", ["other_asgi_app", "__wrapped__", None])
async def test_the_prefix_of_an_app_in_a_wrapper(kept_in):
    async def wrapper(scope, receive, send):
        await inner(scope, receive, send)

    inner, app = on_fastapi(root_path="/api"), Middleware(wrapper, routes=ONCE)
    if kept_in:
        setattr(wrapper, kept_in, inner)
    else:
        await Caller(app, path="/any")
    assert await twice(app, "/api/login") == [201, 429]


@pytest.mark.parametrize(
    ("make", "statuses"),
    [(on_fastapi, [404, 404]), (on_litestar, [201, 429]), (on_flask, [201, 429])],
)
async def test_doubled_slashes_count_where_the_app_routes_them(make, statuses):
    assert await twice(Middleware(make(), routes=ONCE), "//login") == statuses


def test_a_websocket_handshake_counts_toward_the_rate_limit():
    app = FastAPI()

    @app.websocket("/feed")
    async def feed(socket: WebSocket):
        await socket.accept()
        await socket.send_json(onbudget.remaining())

    client = TestClient(Middleware(app, routes={"GET /feed": {"rate": 0.001, "burst": 1}}))
    with client.websocket_connect("/feed") as socket:
        assert socket.receive_json() is None
    with pytest.raises(WebSocketDenialResponse) as refused, client.websocket_connect("/feed"):
        pass
    assert (refused.value.status_code, refused.value.json()["reason"]) == (429, "rate_limited")


def test_a_wsgi_app_is_a_clear_error():
    for app in (flask := Flask(__name__), flask.wsgi_app, lambda environ, start_response: []):
        with pytest.raises(ConfigError, match="Run it unchanged with `onbudget serve"):
            Middleware(app)


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("path", "headers", "line"),
    [
        ("/orders/7", {}, 'under [server], or set it under [routes."GET /orders/{id}"]'),
        ("/reports/7", {}, 'raise `budget` under [routes."/reports/{id}"]'),
        ("/orders/7", {"Request-Timeout-Ms": "50"}, "Its caller set that limit"),
    ],
)
async def test_the_log_line_for_a_504_names_the_route_and_the_setting(
    caplog, monkeypatch, path, headers, line
):
    async def app(scope, receive, send):
        await asyncio.sleep(60)

    monkeypatch.setattr(onbudget.telemetry.logs, "_kinds", {})
    guarded = Middleware(app, budget=1, routes={"/reports/{id}": {"budget": 2}})
    call = await Caller(guarded, "GET", path, headers)
    assert f"Answered 504 on GET {path.replace('7', '{id}')}: " in caplog.text
    assert line in caplog.text and b"routes" not in call.body
