"""A FastAPI app with what real ones have. It does not mention onbudget."""

import asyncio
import hashlib
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI, Request, Response, UploadFile
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware

CONNECTIONS = 3


@asynccontextmanager
async def lifespan(app):
    yield {"pool": asyncio.Semaphore(CONNECTIONS), "orders": [], "mails": []}


app = FastAPI(lifespan=lifespan, max_body_size=10_000)
app.add_middleware(GZipMiddleware)
app.add_middleware(
    CORSMiddleware, allow_origins=["https://page.test"], allow_methods=["*"], allow_headers=["*"]
)


@app.middleware("http")
async def stamp(request, call_next):
    response = await call_next(request)
    response.headers["X-Shop"] = request.url.scheme
    return response


async def database(request: Request):
    await request.state.pool.acquire()
    try:
        yield request.state.orders
    finally:
        await asyncio.sleep(0.001)
        request.state.pool.release()


class Order(BaseModel):
    item: str


Database = Annotated[list, Depends(database)]
api, orders = APIRouter(prefix="/api"), APIRouter(prefix="/orders")


@orders.post("/", status_code=201)
def create(order: Order, db: Database, tasks: BackgroundTasks, request: Request, reply: Response):
    db.append(order.item)
    tasks.add_task(request.state.mails.append, order.item)
    reply.set_cookie("last", order.item)
    reply.set_cookie("count", str(len(db)))
    return {"url": str(request.url_for("read", number=len(db) - 1))}


@orders.get("/{number}")
async def read(number: int, db: Database, wait: float = 0):
    await asyncio.sleep(wait)
    return {"item": db[number], "notes": "long " * 500}


@api.post("/uploads", max_body_size=5_000_000)
async def upload(file: UploadFile):
    return hashlib.sha256(await file.read()).hexdigest()


@api.put("/raw", max_body_size=5_000_000)
async def raw(request: Request):
    return hashlib.sha256(await request.body()).hexdigest()


@api.get("/events")
async def events():
    async def ticks():
        for number in range(3):
            yield f"data: {number}\n\n"
            await asyncio.sleep(0.01)

    return StreamingResponse(ticks(), media_type="text/event-stream")


@api.get("/about")
async def about(request: Request):
    state = request.state
    return {"client": request.client.host, "mails": state.mails, "free": state.pool._value}


@app.get("/loop")
async def loop():
    return type(asyncio.get_running_loop()).__module__.partition(".")[0]


api.include_router(orders)
app.include_router(api)
