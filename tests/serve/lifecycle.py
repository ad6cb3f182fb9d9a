"""An app that a test controls with files in its folder. It prints what happens to it."""

import asyncio
import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route


def say(what):
    print(f"app: {what}", flush=True)


def flag_is_set(name):
    if found := Path(name).exists():
        say(name)
    return found


def block_until(name):
    while not Path(name).exists():
        time.sleep(0.01)


async def until(name):
    while not Path(name).exists():
        await asyncio.sleep(0.01)


if flag_is_set("fail-import"):
    raise RuntimeError("this release is broken")
if flag_is_set("freeze-import"):
    os.kill(os.getpid(), signal.SIGSTOP)
if flag_is_set("block-import"):
    threading.Event().wait()


async def about(request):
    """With `?until=NAME`, it answers once that file exists."""
    if name := request.query_params.get("until"):
        say("waiting")
        await until(name)
    scope = {key: request.scope[key] for key in ("path", "root_path", "scheme", "client")}
    return JSONResponse({"pid": os.getpid(), "colour": os.environ.get("COLOUR"), **scope})


def in_anyio(request):
    say("in a thread")
    block_until(request.query_params["until"])
    return JSONResponse(os.getpid())


async def in_executor(request):
    return await asyncio.to_thread(in_anyio, request)


async def in_background(request):
    return JSONResponse(os.getpid(), background=BackgroundTask(in_anyio, request))


def ticks(name):
    """A stream that is healthy until that file exists, and then hangs."""
    while not Path(name).exists():
        yield b"."
        time.sleep(0.01)
    block_until("never")


def wsgi(environ, start_response):
    if environ["PATH_INFO"] == "/ticks":
        start_response("200 OK", [])
        return ticks("hang")
    if name := environ["QUERY_STRING"].removeprefix("until="):
        say("in a thread")
        block_until(name)
        say("thread finished")
    start_response("200 OK", [])
    return [b'{"pid": %d}' % os.getpid()]


async def events(request):
    async def source():
        yield "first"
        await until(request.query_params["until"])
        yield "last"

    return EventSourceResponse(source())


async def chunks(request):
    async def source():
        yield b"first"
        await until(request.query_params["until"])

    return StreamingResponse(source())


def fork(request):
    """Returns the start method that the app found, and how each child ended."""
    method, statuses = multiprocessing.get_start_method(allow_none=True), []
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        os.kill(child.pid, number)
        child.join(10)
        statuses.append(child.exitcode)
        child.kill()
    return JSONResponse([method, statuses])


def read_stdin(request):
    return JSONResponse(sys.stdin.readline())


@asynccontextmanager
async def lifespan(app):
    if flag_is_set("fail-start"):
        raise ConnectionError("the database is away")
    if flag_is_set("block-start"):
        threading.Event().wait()
    if flag_is_set("hang-start"):
        try:
            await until("never")
        finally:
            say("start cancelled")
    if flag_is_set("handle-signals"):
        signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b"app: got SIGUSR1\n"))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, say, "got SIGTERM")
    yield
    if flag_is_set("hang-end"):
        await until("never")
    say("ended")


_HANDLERS = [about, in_anyio, in_executor, in_background, events, chunks, fork, read_stdin]
app = Starlette(
    routes=[Route(f"/{each.__name__}", each, methods=["GET", "POST"]) for each in _HANDLERS],
    lifespan=lifespan,
)
