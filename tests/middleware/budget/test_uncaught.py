"""An app's handler for every error does not hide a failed call, and a chosen 500 stays a 500."""

from contextlib import suppress

import flask
import litestar
import pytest
import quart
from fastapi import FastAPI, HTTPException, Response
from werkzeug.exceptions import InternalServerError

from onbudget import CircuitOpen, Middleware
from onbudget.serve.wsgi.bridge import Bridge
from tests.middleware.asgi import Caller


def work(action, abort):
    """If it returns, the handler answers 500 by its own choice."""
    if action == "uncaught":
        raise CircuitOpen
    try:
        raise CircuitOpen
    except CircuitOpen as error:
        if action == "bug":
            raise KeyError from None
        if action == "abort":
            raise abort from error


def on_fastapi():
    app = FastAPI()
    app.add_exception_handler(Exception, lambda request, error: Response(status_code=500))
    app.get("/{action}", status_code=500)(lambda action: work(action, HTTPException(500)))
    return app


def mounted_behind_a_middleware():
    app = FastAPI()
    app.middleware("http")(lambda request, call_next: call_next(request))
    app.mount("", on_fastapi())
    return app


def on_flask():
    app = flask.Flask(__name__)
    app.register_error_handler(Exception, lambda error: ("", 500))
    app.get("/<action>")(lambda action: (work(action, InternalServerError()) or "", 500))
    return Bridge(app)


def on_litestar():
    @litestar.get("/{action:str}", status_code=500)
    async def view(action: litestar.params.FromPath[str]) -> None:
        work(action, litestar.exceptions.HTTPException(status_code=500))

    def answer(request, error):
        return litestar.Response("", status_code=500)

    return litestar.Litestar([view], exception_handlers={Exception: answer}, logging_config=None)


def on_quart():
    async def view(action):
        return work(action, InternalServerError()) or "", 500

    app = quart.Quart(__name__)
    app.register_error_handler(Exception, lambda error: ("", 500))
    app.get("/<action>")(view)
    return app


@pytest.mark.parametrize(
    "make", [on_fastapi, mounted_behind_a_middleware, on_flask, on_litestar, on_quart]
)
async def test_only_an_uncaught_failed_call_replaces_the_500(make):
    app, statuses = Middleware(make()), {}
    for action in ("uncaught", "caught", "bug", "abort"):
        call = Caller(app, path=f"/{action}", headers={"Host": "shop"}, root_path="")
        with suppress(KeyError):  # Starlette raises it again for the server's log.
            await call
        statuses[action] = call.status
    assert statuses == {"uncaught": 503, "caught": 500, "bug": 500, "abort": 500}
