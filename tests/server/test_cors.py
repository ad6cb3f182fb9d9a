"""A page of another origin can read our refusals, if the app lets it read its own answers."""

import asyncio

import pytest
from fastapi import FastAPI
from flask import Flask, request
from litestar import Litestar, get
from litestar.config.cors import CORSConfig
from starlette.middleware.cors import CORSMiddleware

from onbudget import Middleware
from onbudget.server import cors
from onbudget.server.wsgi import bridge
from tests.server.asgi import Caller

SHOP, ALLOWED = "https://shop.test", "access-control-allow-origin"
EXPIRED = {"Request-Timeout-Ms": "0"}


@pytest.fixture(autouse=True)
def patient(monkeypatch):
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

    @app.after_request
    def allow(response):
        if request.origin == SHOP:
            response.access_control_allow_origin = SHOP
            response.access_control_allow_credentials = True
        return response

    return bridge(app)


@pytest.mark.parametrize("answered_before", [True, False])
@pytest.mark.parametrize("make", [on_fastapi, on_litestar, on_flask])
async def test_a_refusal_is_readable_by_the_origins_that_the_app_allows(make, answered_before):
    app = Middleware(make(), rate=0.001, burst=1 + 2 * answered_before)
    for origin in [SHOP, "https://other.test"] * answered_before:
        assert (await Caller(app, headers={"Origin": origin})).status == 200
    late = await Caller(app, headers={"Origin": SHOP, **EXPIRED})
    limited = await Caller(app, headers={"Origin": SHOP})
    stranger = await Caller(app, headers={"Origin": "https://other.test"})
    assert [call.status for call in (late, limited, stranger)] == [504, 429, 429]
    for call in (late, limited):
        assert call.headers[ALLOWED] == SHOP
        assert call.headers["access-control-allow-credentials"] == "true"
    assert "Retry-After" in limited.headers["access-control-expose-headers"]
    assert ALLOWED not in stranger.headers


async def test_preflights_spend_no_tokens():
    app = Middleware(on_fastapi(), rate=0.001, burst=1)
    preflight = {"Origin": SHOP, "Access-Control-Request-Method": "GET"}
    assert [(await Caller(app, "OPTIONS", headers=preflight)).status for _ in "abc"] == [200] * 3
    assert [(await Caller(app, "OPTIONS")).status for _ in "ab"] == [405, 429]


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
    assert (looptime, asked) == (0.05, ["OPTIONS"] * cors.MOST_PREFLIGHTS)
