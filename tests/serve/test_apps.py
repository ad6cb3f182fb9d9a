"""Every shape of app that uvicorn or gunicorn starts."""

from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
from sentry_sdk.integrations.asgi import SentryAsgiMiddleware
from starlette.endpoints import HTTPEndpoint
from starlette.responses import PlainTextResponse

from onbudget import ConfigError
from onbudget.serve.worker import adapt

HELLO = PlainTextResponse("hello")


async def asgi3(scope, receive, send, response=HELLO):
    await response(scope, receive, send)


async def passes_on(*arguments):
    await asgi3(*arguments)


class Asgi2:
    def __init__(self, scope):
        self.scope = scope

    async def __call__(self, receive, send):
        await HELLO(self.scope, receive, send)


class Endpoint(HTTPEndpoint):
    async def get(self, request):
        return HELLO


def wsgi(environ, start_response):
    start_response("200 OK", [])
    return [b"hello"]


class MadeWithNoArguments(PlainTextResponse):
    def __init__(self):
        super().__init__("hello")


APPS = {
    "function": asgi3,
    "object": HELLO,
    "method": HELLO.__call__,
    "partial": partial(asgi3, response=HELLO),
    "partial of an object": partial(HELLO),
    "any arguments": passes_on,
    "returns an awaitable": lambda scope, receive, send: asgi3(scope, receive, send),
    "awaitable class": Endpoint,
    "Sentry": SentryAsgiMiddleware(HELLO),
    "ASGI 2 class": Asgi2,
    "ASGI 2 function": lambda scope: Asgi2(scope),
    "factory": lambda: asgi3,
    "factory with defaults": lambda debug=False, name="": asgi3,
    "factory with any arguments": lambda *_, **__: asgi3,
    "factory class": MadeWithNoArguments,
    "WSGI": wsgi,
    "WSGI with any arguments": lambda *arguments: wsgi(*arguments),
    "WSGI factory": lambda: wsgi,
}


def options(factory=False):
    return SimpleNamespace(app="shop:app", factory=factory, threads=None)


@pytest.mark.parametrize("shape", APPS)
async def test_it_answers(shape):
    transport = httpx2.ASGITransport(adapt(APPS[shape], options()))
    async with httpx2.AsyncClient(transport=transport) as client:
        assert (await client.get("http://shop/")).text == "hello"


def test_a_wrong_object_is_named_and_an_error_in_a_factory_is_not_hidden():
    with pytest.raises(ConfigError, match="shop:app is a dict"):
        adapt({}, options())
    with pytest.raises(ConfigError, match="What shop:app returns is a NoneType"):
        adapt(lambda: None, options(factory=True))
    with pytest.raises(TypeError, match="has no len"):
        adapt(lambda debug=False, name=None: len(name), options())
