"""The report service. Both sides run this same file: on uvicorn, and on `onbudget serve`."""

import asyncio
import sqlite3
import time

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route

import onbudget

CONNECTIONS = 5
READ_A_ROW = 0.001
SCAN = """
    WITH RECURSIVE sales(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM sales LIMIT ?)
    SELECT sum(read_from_disk(n)) FROM sales
"""


def read_from_disk(row: int) -> int:
    """A row takes the same time on every machine, and leaves the CPU to the other side."""
    time.sleep(READ_A_ROW)
    return row


pool: asyncio.Queue[sqlite3.Connection] = asyncio.Queue()
for _ in range(CONNECTIONS):
    connection = sqlite3.connect(":memory:", check_same_thread=False)
    connection.create_function("read_from_disk", 1, read_from_disk)
    pool.put_nowait(connection)


async def report(request: Request) -> JSONResponse:
    with onbudget.queued("the database pool"):  # It only names the wait, for the log.
        db = await pool.get()
    try:
        rows = request.path_params["rows"]
        (total,) = await run_in_threadpool(lambda: db.execute(SCAN, (rows,)).fetchone())
    finally:
        pool.put_nowait(db)
    return JSONResponse({"total": total})


app = Starlette(routes=[Route("/report/{rows:int}", report)])
