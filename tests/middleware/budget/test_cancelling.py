"""Cancelling a handler never skips its clean-up, or that of the middlewares around it."""

import asyncio
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from fastapi import Depends, FastAPI
from litestar import Litestar, get
from litestar.di import NamedDependency
from starlette.applications import Starlette
from starlette.middleware import Middleware as Layer
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response
from starlette.routing import Route

import onbudget
from onbudget import Middleware, deadline, detached
from tests.middleware.asgi import Caller

pytestmark = pytest.mark.looptime


class Resources:
    def __init__(self):
        self.held, self.events = 0, []

    @asynccontextmanager
    async def hold(self):
        self.held += 1
        try:
            yield
        finally:
            await asyncio.sleep(0.7)
            self.held -= 1

    async def dependency(self):
        async with self.hold():
            yield

    async def dispatch(self, request, call_next):
        async with self.hold():
            response = await call_next(request)
            self.events.append(response.status_code)
            return response

    async def work(self):
        async with self.hold():
            try:
                await asyncio.sleep(60)
            except asyncio.CancelledError:
                self.events.append("cancelled")
                raise
        return Response()


def fastapi(resources, middlewares=1):
    app = FastAPI()
    app.api_route("/", methods=["GET", "POST"], dependencies=[Depends(resources.dependency)])(
        resources.work
    )
    for _ in range(middlewares):
        app.middleware("http")(resources.dispatch)
    return app


def added(resources, **options):
    app = fastapi(resources, middlewares=2)
    app.add_middleware(Middleware, **options)
    return app


def between(resources, **options):
    app = added(resources, **options)
    app.middleware("http")(lambda request, call_next: call_next(request))
    return app


def mounted(resources, **options):
    app = FastAPI()
    app.middleware("http")(resources.dispatch)
    app.mount("", fastapi(resources))
    return Middleware(app, **options)


def on_a_route(resources, **options):
    async def work(request):
        return await resources.work()

    layer = Layer(BaseHTTPMiddleware, dispatch=resources.dispatch)
    route = Route("/", work, methods=["GET", "POST"], middleware=[layer])
    return Middleware(Starlette(routes=[route]), **options)


def around(resources, **options):
    return Middleware(fastapi(resources), **options)


STACKS = [around, added, between, mounted, on_a_route]


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("ending", ["the caller leaves", "the budget ends", "overrun ends"])
async def test_a_handler_is_cancelled_once(stack, ending):
    app = stack(resources := Resources(), budget=1, overrun=1)
    call = Caller(app, "POST" if ending == "overrun ends" else "GET")
    if ending == "the caller leaves":
        await asyncio.sleep(0.5)
        call.leave()
    await call
    assert (resources.held, resources.events[0]) == (0, "cancelled")
    assert asyncio.get_running_loop().time() < 10
    if ending == "overrun ends":  # No middleware may take half a write for a finished one.
        assert resources.events[1:] == ([500] if stack is mounted else [])
    assert call.status == (499 if ending == "the caller leaves" else 504)


@pytest.mark.parametrize("copies_the_scope", [False, True])
async def test_an_app_that_a_wrapper_hides_is_left_to_end(copies_the_scope):
    inner = fastapi(resources := Resources())

    async def wrapper(scope, receive, send):
        await inner(dict(scope) if copies_the_scope else scope, receive, send)

    call = await Caller(app := Middleware(wrapper, budget=1))
    assert (call.status, call.answered_at, resources.held, resources.events) == (504, 1, 0, [200])
    await Caller(app)
    assert ("cancelled" in resources.events, resources.held) == (not copies_the_scope, 0)


async def test_a_middleware_at_work_is_not_cancelled_and_the_handler_then_never_runs():
    app = fastapi(resources := Resources())

    @app.middleware("http")
    async def slow(request, call_next):
        await asyncio.sleep(2)
        return await call_next(request)

    call = await Caller(Middleware(app, budget=1))
    assert (call.status, call.answered_at, resources.held, resources.events) == (504, 1, 0, [504])


async def test_litestar_is_cancelled_once():
    resources = Resources()

    @get("/")
    async def work() -> None:
        await resources.work()

    await Caller(Middleware(Litestar([work]), budget=1))
    assert (resources.held, resources.events) == (0, ["cancelled"])


@pytest.mark.parametrize("count", [1, 2])
async def test_every_generator_dependency_of_litestar_is_closed(count):
    async def connection():
        async with resources.hold():
            yield 1

    async def session():
        async with resources.hold():
            yield 2

    async def plain():
        return 2

    @get("/", dependencies={"a": connection, "b": session if count == 2 else plain})
    async def work(a: NamedDependency[int], b: NamedDependency[int]) -> None:
        await resources.work()

    resources = Resources()
    call = await Caller(Middleware(Litestar([work]), budget=1))
    assert (call.status, call.answered_at, resources.held) == (504, 1, 0)
    assert resources.events == (["cancelled"] if count == 1 else [])


@pytest.mark.parametrize("others", [0, 100])
async def test_the_tasks_of_an_anyio_group_keep_their_clean_up(others):
    async def child():
        async with resources.hold():
            await asyncio.sleep(2.005)

    async def handler(request):
        async with anyio.create_task_group() as group:
            group.start_soon(child)
        await resources.work()

    resources, other_tasks = Resources(), asyncio.gather(*(asyncio.sleep(5) for _ in range(others)))
    call = await Caller(Middleware(Starlette(routes=[Route("/", handler)]), budget=1))
    assert (call.answered_at, resources.held, resources.events) == (1, 0, ["cancelled"])
    await other_tasks


async def test_a_detached_clean_up_that_has_begun_is_not_cut():
    async def handler(request):
        try:
            await asyncio.sleep(0.9)
        finally:
            with detached():
                await asyncio.sleep(3)
                released.append(True)
        return Response()

    released = []
    call = await Caller(Middleware(Starlette(routes=[Route("/", handler)]), budget=1))
    assert (call.status, call.answered_at, released) == (504, 1, [True])


@pytest.mark.parametrize("leaves", [True, False])
async def test_an_app_that_cancels_its_own_handler_is_not_cancelled_again(leaves):
    async def like_django(scope, receive, send):
        view = asyncio.create_task(resources.work())
        while (await receive())["type"] != "http.disconnect":
            pass
        view.cancel()
        await asyncio.gather(view, return_exceptions=True)

    resources = Resources()
    call = Caller(Middleware(like_django, budget=1))
    if leaves:
        await asyncio.sleep(0.5)
        call.leave()
    await call
    assert (resources.held, resources.events) == (0, ["cancelled"])


@pytest.mark.parametrize("early", [0, 0.002])
async def test_clean_up_after_a_call_that_ends_with_the_budget_is_not_cancelled(early):
    async def answer(request):
        await asyncio.sleep(1 - early if early else 60)
        return httpx2.Response(504)

    async def handler(request):
        async with resources.hold():
            (await client.get("http://stock")).raise_for_status()

    resources, client = Resources(), onbudget.AsyncClient(transport=httpx2.MockTransport(answer))
    call = await Caller(Middleware(Starlette(routes=[Route("/", handler)]), budget=1))
    assert (call.status, call.answered_at, resources.held) == (504, 1, 0)


async def test_calls_that_keep_failing_do_not_put_the_cancellation_off_for_ever(looptime):
    async def app(scope, receive, send):
        while True:
            await asyncio.gather(client.get("http://stock"), return_exceptions=True)
            await asyncio.sleep(0.1)

    client = onbudget.AsyncClient(transport=httpx2.MockTransport(lambda _: httpx2.Response(200)))
    await Caller(Middleware(app, budget=0.95))
    await Caller(Middleware(app, budget=1))
    assert float(looptime) < 4.1


@pytest.mark.parametrize("leaves", [True, False])
@pytest.mark.parametrize("way", [lambda fill: fill, asyncio.gather])
async def test_a_detached_block_outlives_its_caller_and_the_handler_is_cancelled_after(leaves, way):
    async def fill():
        with detached():
            await asyncio.sleep(3.005)
            resources.events.append("filled")

    async def handler(request):
        await way(fill())
        await resources.work()

    resources = Resources()
    call = Caller(Middleware(Starlette(routes=[Route("/", handler)]), budget=1))
    if leaves:
        await asyncio.sleep(0.5)
        call.leave()
    await call
    assert resources.events == ["filled", "cancelled"]
    assert leaves or call.answered_at == 1


async def test_a_deadline_waits_for_a_detached_block_of_its_own_task_only(looptime):
    async def fill():
        with detached():
            await asyncio.sleep(3)

    with pytest.raises(onbudget.DeadlineExceeded):
        async with deadline(1):
            await fill()
            await asyncio.sleep(60)
    assert 3 <= float(looptime) < 3.1
    with pytest.raises(onbudget.DeadlineExceeded):
        async with deadline(1):
            await asyncio.shield(shared := asyncio.create_task(fill()))
    assert float(looptime) < 4.1
    await shared
