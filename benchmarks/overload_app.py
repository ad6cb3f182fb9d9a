"""A service with three bottlenecks, each of which can serve about 200 requests a second."""

import asyncio
import time

from fastapi import FastAPI

app = FastAPI()
connections = asyncio.Semaphore(10)
BOTH = ["GET", "POST"]


@app.api_route("/cpu", methods=BOTH)
async def cpu():
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass


@app.api_route("/cpu-later", methods=BOTH)
async def cpu_after_a_wait():
    await asyncio.sleep(0.01)
    await cpu()


@app.api_route("/threads", methods=BOTH)
def threads():
    time.sleep(0.2)  # In one of Starlette's 40 threads.


@app.api_route("/pool", methods=BOTH)
async def pool():
    async with connections:
        await asyncio.sleep(0.05)


@app.get("/other")
async def other():
    pass
