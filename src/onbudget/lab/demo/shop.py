"""Stand-ins for the business logic: a database with a pool of connections, and heavy work."""

import asyncio
import time

CONNECTIONS = 10
QUERY = 0.02
CAPACITY = CONNECTIONS / QUERY
PRICING = 0.01

_pool = asyncio.Semaphore(CONNECTIONS)
reservations: list[str] = []
"""The order of each reservation. The demo looks here for orders that were reserved twice."""


async def reserve(order: str) -> int:
    reservations.append(order)  # Nothing stops a write that has begun, so it counts from here.
    number = len(reservations)
    async with _pool:
        await asyncio.sleep(QUERY)
    return number


def compute_price() -> int:
    """Block the process as a computation would, but for the same time on every machine."""
    time.sleep(PRICING)
    return 1999
