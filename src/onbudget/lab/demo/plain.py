"""The same two services as a careful team writes them without onbudget, for plain uvicorn.

They have the same timeout, the same retry and a readiness probe.
"""

import asyncio
import os
from contextlib import suppress

import httpx2
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

from onbudget.lab.demo.shop import quote, reserve_stock

client = httpx2.AsyncClient(base_url=os.environ.get("INVENTORY_URL", ""), timeout=0.3)


async def create_order(request: Request) -> JSONResponse:
    order = await request.json()
    for attempt in range(2):
        if attempt:
            await asyncio.sleep(0.1)
        with suppress(httpx2.TransportError):
            reply = await client.post("/reservations", json=order)
            if reply.is_success:
                return JSONResponse(reply.json(), 201)
            if reply.is_client_error:
                break
    return JSONResponse({"error": "The stock could not be reserved."}, 502)


app = Starlette(routes=[Route("/orders", create_order, methods=["POST"]), Route("/quote", quote)])
app.routes.append(Route("/readyz", JSONResponse("ok")))
inventory = Starlette(routes=[Route("/reservations", reserve_stock, methods=["POST"])])
