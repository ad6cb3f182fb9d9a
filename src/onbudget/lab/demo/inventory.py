"""The inventory service. The middleware runs a keyed write once, and replays it for a repeat."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import onbudget
from onbudget.lab.demo import shop


async def reserve_stock(request: Request) -> JSONResponse:
    order = await request.json()
    return JSONResponse({"reservation": await shop.reserve(order["id"])}, 201)


app = Starlette(routes=[Route("/reservations", reserve_stock, methods=["POST"])])
app.add_middleware(onbudget.Middleware)
