"""A bad setting is reported at once, or else when the server starts."""

from functools import partial, wraps

import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware

from onbudget import ConfigError, Middleware
from tests.middleware.calls import Handler, call


def in_a_closure(inner):
    async def wrapper(scope, receive, send):
        await inner(scope, receive, send)

    return wrapper


async def forward(scope, receive, send, *, to):
    await to(scope, receive, send)


class InASlot:
    __slots__ = ("_next",)

    def __init__(self, app):
        self._next = app

    async def __call__(self, scope, receive, send):
        await self._next(scope, receive, send)


PLAIN = [lambda app: app, GZipMiddleware, lambda app: wraps(app, updated=())(in_a_closure(app))]
OPAQUE = [in_a_closure, InASlot, lambda app: partial(forward, to=app)]
"""These keep their app where no public attribute leads."""


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
@pytest.mark.parametrize("wrapper", PLAIN)
async def test_a_bad_setting_in_add_middleware_fails_the_lifespan(framework, wrapper):
    async def receive():
        return {"type": "lifespan.startup"}

    async def send(message):
        sent.append(message)

    app, sent = framework(), []
    app.add_middleware(wrapper)
    app.add_middleware(Middleware, rate=-1)
    await app({"type": "lifespan"}, receive, send)
    assert [(m["type"], "rate" in m["message"]) for m in sent] == [
        ("lifespan.startup.failed", True)
    ]
    with pytest.raises(ConfigError, match="rate"):
        await call(app)


@pytest.mark.parametrize("framework", [Starlette, FastAPI])
@pytest.mark.parametrize("wrapper", OPAQUE)
async def test_a_bad_setting_around_an_opaque_middleware_raises_in_every_call(framework, wrapper):
    app = framework()
    app.add_middleware(wrapper)
    app.add_middleware(Middleware, rate=-1)
    with pytest.raises(ConfigError, match="rate"):
        await app({"type": "lifespan"}, None, None)
    with pytest.raises(ConfigError, match="rate"):
        await call(app)


@pytest.mark.parametrize("wrapper", PLAIN + OPAQUE)
async def test_a_bad_setting_in_a_direct_call_raises_at_once(wrapper):
    await call(used := Starlette())
    for app in (Handler(), FastAPI(), used, used.router):
        with pytest.raises(ConfigError, match="rate"):
            Middleware(wrapper(app), rate=-1)
