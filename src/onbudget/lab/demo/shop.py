"""The handlers that both sides share. They stand in for a database's pool, and for heavy work."""

import asyncio
import time

from starlette.requests import Request
from starlette.responses import JSONResponse

CONNECTIONS = 10
QUERY = 0.02
CAPACITY = CONNECTIONS / QUERY
PRICING = 0.01

_pool = asyncio.Semaphore(CONNECTIONS)
reservations: list[str] = []
"""The order of each reservation. The demo looks here for orders that were reserved twice."""


async def reserve_stock(request: Request) -> JSONResponse:
    order = await request.json()
    reservations.append(order["id"])  # Nothing stops a write that has begun, so it counts now.
    number = len(reservations)
    async with _pool:
        await asyncio.sleep(QUERY)
    return JSONResponse({"reservation": number}, 201)


async def quote(request: Request) -> JSONResponse:
    """Block the process as a computation would, but for the same time on every machine."""
    time.sleep(PRICING)
    return JSONResponse({"price": 1999})
