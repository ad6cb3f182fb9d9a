"""`http.route` is the whole template, and never holds a part of the caller's path."""

import litestar
import pytest
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response
from starlette.routing import Host, Mount, Route, Router

from onbudget import Middleware
from tests.middleware.asgi import Caller


def starlette_app():
    items = [Route("/items/{id:int}", lambda request: Response())]
    return Starlette(
        routes=[
            *items,
            Mount("/shops/{id}", routes=[Mount("/v{version:int}", routes=items)]),
            Mount("/zipped", GZipMiddleware(Router([Mount("/{shop}", routes=items)]))),
            Mount("/static", Response()),
            Mount("/fastapi", fastapi_app()),
            Mount("/litestar", litestar_app()),
            Host("{shop}.test", Router([Mount("/hosted", routes=items)])),
        ]
    )


def fastapi_app():
    app, admin = (FastAPI(telemetry={"metrics": False}) for _ in range(2))
    items, shops = APIRouter(), APIRouter()
    for router in (items, admin):
        router.get("/{id}")(lambda id: None)
    items.add_route("/plain/{id}", lambda request: Response())
    shops.include_router(items, prefix="/items")
    shops.mount("/admin", admin)
    app.include_router(items, prefix="/users")
    app.include_router(shops, prefix="/shops/{shop}")
    app.get("/files/{name:path}")(lambda name: None)
    app.mount("/admin", admin)
    return app


def litestar_app():
    @litestar.get(["/", "/items/{id:int}"])
    async def item() -> None: ...

    @litestar.asgi("/static", is_mount=True, copy_scope=False)
    async def static(
        scope: litestar.types.Scope, receive: litestar.types.Receive, send: litestar.types.Send
    ) -> None:
        await Response()(scope, receive, send)

    return litestar.Litestar(
        [item, litestar.Router("/v1", route_handlers=[item, static])], logging_config=None
    )


LABELS = {
    starlette_app: {
        "/items/7": "/items/{id}",
        "/shops/7/v007/items/7": "/shops/{id}/v{version}/items/{id}",
        "/shops/7/missing": "/shops/{id}/{path}",
        "/zipped/7/items/7": "/zipped/{shop}/items/{id}",
        "/static/7.css": "/static/{path}",
        "/hosted/items/7": "/hosted/items/{id}",
        "/fastapi/users/7": "/fastapi/users/{id}",
        "/fastapi/missing": "/fastapi/{path}",
        "/litestar/v1/items/7": "/litestar/v1/items/{id}",
        "/missing/7": None,
        "/listed/7/7": "/listed/{rest}",
    },
    fastapi_app: {
        "/users/7": "/users/{id}",
        "/users/plain/7": "/users/plain/{id}",
        "/shops/7/items/7": "/shops/{shop}/items/{id}",
        "/shops/7/admin/7": "/shops/{shop}/admin/{id}",
        "/admin/7": "/admin/{id}",
        "/admin/7/missing": "/admin/{path}",
        "/files/7/7": "/files/{name}",
        "/docs": "/docs",
        "/missing/7": None,
    },
    litestar_app: {
        "/v1/items/7": "/v1/items/{id}",
        "/v1/static/7.css": "/v1/static/{path}",
        "/missing/7": None,
    },
}


@pytest.mark.parametrize("root_path", ["", "/behind"])
@pytest.mark.parametrize("make", LABELS)
async def test_labels(sdk, make, root_path):
    app, found = Middleware(make(), routes={"GET /listed/{rest:path}": {"budget": 9}}), {}
    for path in LABELS[make]:
        before = sdk.counts(by="http.route")
        await Caller(app, "GET", root_path + path, {"host": "a.test"}, root_path=root_path)
        [found[path]] = sdk.counts(by="http.route") - before
    assert found == LABELS[make]
