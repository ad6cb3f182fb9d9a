"""A page of another origin can read our refusals, if the app lets it read its own answers."""

import asyncio

import pytest
from fastapi import FastAPI, Request, Response
from flask import Flask
from flask_cors import CORS
from litestar import Litestar, get
from litestar.config.cors import CORSConfig
from starlette.middleware.cors import CORSMiddleware

from onbudget import Middleware
from onbudget.middleware import cors
from onbudget.serve.wsgi.bridge import Bridge
from tests.middleware.asgi import Caller

SHOP, ALLOWED = "https://shop.test", "access-control-allow-origin"
PREFLIGHT = {"Origin": SHOP, "Access-Control-Request-Method": "GET"}
EXPIRED = {"Request-Timeout-Ms": "0"}


@pytest.fixture(autouse=True)
def long_preflight_wait(monkeypatch):
    monkeypatch.setattr(cors, "PREFLIGHT_WAIT", 20)


def on_fastapi():
    app = FastAPI()
    app.get("/")(lambda: None)
    app.add_middleware(CORSMiddleware, allow_origins=[SHOP], allow_credentials=True)
    return app


def on_litestar():
    @get("/")
    async def page() -> None:
        return None

    return Litestar([page], cors_config=CORSConfig(allow_origins=[SHOP], allow_credentials=True))


def on_flask():
    app = Flask(__name__)
    app.get("/")(lambda: "")
    CORS(app, origins=[SHOP], supports_credentials=True)
    return Bridge(app)


@pytest.mark.parametrize("answered_before", [True, False])
@pytest.mark.parametrize("make", [on_fastapi, on_litestar, on_flask])
async def test_a_refusal_is_readable_by_the_origins_that_the_app_allows(make, answered_before):
    app = Middleware(make(), rate=0.001, burst=1 + 2 * answered_before)
    for origin in [SHOP, "https://other.test"] * answered_before:
        assert (await Caller(app, headers={"Origin": origin})).status == 200
    late = await Caller(app, headers={"Origin": SHOP, **EXPIRED})
    limited = await Caller(app, headers={"Origin": SHOP})
    other = await Caller(app, headers={"Origin": "https://other.test"})
    assert [call.status for call in (late, limited, other)] == [504, 429, 429]
    for call in (late, limited):
        assert call.headers[ALLOWED] == SHOP
        assert call.headers["access-control-allow-credentials"] == "true"
    assert "Retry-After" in limited.headers["access-control-expose-headers"]
    assert ALLOWED not in other.headers


async def test_an_app_with_no_cors_library_is_not_asked_and_its_answers_are_copied():
    app, seen = FastAPI(), []

    @app.api_route("/{path}", methods=["GET", "OPTIONS"])
    async def view(request: Request):
        seen.append(request.method)
        return Response(headers={ALLOWED: SHOP})

    app, late = Middleware(app), {"Origin": SHOP, **EXPIRED}
    assert ALLOWED not in (await Caller(app, path="/a", headers=late)).headers
    await Caller(app, path="/a", headers={"Origin": SHOP})
    for path in ("/a", "/b"):
        assert (await Caller(app, path=path, headers=late)).headers[ALLOWED] == SHOP
    assert seen == ["GET"]


@pytest.mark.parametrize("make", [on_fastapi, on_litestar, on_flask])
async def test_preflights_spend_no_tokens(make):
    app = Middleware(make(), rate=0.001, burst=1)
    for _ in range(3):
        assert (await Caller(app, "OPTIONS", headers=PREFLIGHT)).status in (200, 204)
    assert [(await Caller(app)).status for _ in "ab"] == [200, 429]
    for name in ("Cookie", "Authorization", "Content-Length"):
        assert (await Caller(app, "OPTIONS", headers={**PREFLIGHT, name: "1"})).status == 429


async def test_a_preflight_is_no_way_around_the_limit_of_a_view_that_takes_any_method():
    app = FastAPI()
    app.api_route("/", methods=["GET", "OPTIONS"])(lambda: "a costly answer")
    app = Middleware(app, rate=0.001, burst=1)
    calls = [await Caller(app, "OPTIONS", headers=PREFLIGHT) for _ in "abc"]
    assert [call.status for call in calls] == [200, 200, 429]


@pytest.mark.looptime
async def test_a_full_server_answers_a_preflight_so_that_the_page_can_read_the_503():
    app = on_fastapi()

    @app.get("/slow")
    async def wait():
        await asyncio.sleep(0.5)

    app = Middleware(app, max_concurrency=1)
    slow = Caller(app, path="/slow")
    await asyncio.sleep(0.1)
    assert (await Caller(app, "OPTIONS", headers=PREFLIGHT)).status == 200
    refused = await Caller(app, headers={"Origin": SHOP})
    assert (refused.status, refused.headers[ALLOWED], (await slow).status) == (503, SHOP, 200)


@pytest.mark.looptime
async def test_an_app_that_does_not_answer_the_preflight_holds_up_no_refusal(monkeypatch, looptime):
    async def hung(scope, receive, send):
        asked.append(scope["method"])
        await asyncio.sleep(600)

    monkeypatch.setattr(cors, "PREFLIGHT_WAIT", 0.05)
    app, asked = Middleware(hung), []
    calls = [
        Caller(app, headers={"Origin": f"https://{n % 20}.test", **EXPIRED}) for n in range(99)
    ]
    assert {call.status for call in await asyncio.gather(*calls)} == {504}
    assert (looptime, asked) == (0.05, ["OPTIONS"] * cors.MAX_PREFLIGHTS)
