"""Under any server, a write gets its whole body, and the framework's limits on it still apply."""

import asyncio

import pytest
from fastapi import FastAPI, Request

from onbudget import Middleware
from onbudget.middleware.budget import body_limit
from tests.middleware.asgi import Caller

pytestmark = pytest.mark.looptime
SIZED, CHUNKED = {"Content-Length": "6"}, {"Transfer-Encoding": "chunked"}


def slow_reader(bodies, wait):
    app = FastAPI()

    @app.post("/")
    async def write(request: Request):
        await asyncio.sleep(wait)
        bodies.append(await request.body())

    return app


@pytest.mark.parametrize("headers", [SIZED, CHUNKED])
async def test_a_body_in_pieces_is_kept_for_a_write_whose_caller_has_left(headers):
    app = Middleware(slow_reader(bodies := [], 0.2))
    call = Caller(app, "POST", headers=headers, body=[(0, b"ab"), (0.01, b"cd"), (0.01, b"ef")])
    await asyncio.sleep(0.05)
    call.leave()
    await call
    assert bodies == [b"abcdef"]


async def test_a_body_too_large_to_read_ahead_can_be_read_after_the_504():
    app, chunks = Middleware(slow_reader(bodies := [], 2), budget=1), [(0, b"x" * 2**19)] * 6
    call = await Caller(app, "POST", headers=CHUNKED, body=chunks)
    assert (call.status, call.answered_at, call.json()["reason"]) == (504, 1, "deadline")
    assert list(map(len, bodies)) == [6 * 2**19]


async def test_bodies_that_break_off_leave_one_line_in_the_log(caplog):
    app = Middleware(slow_reader(bodies := [], 0.2))
    calls = [Caller(app, "POST", headers=SIZED, body=[(0, b"ab"), (0.1, b"cd")]) for _ in range(5)]
    await asyncio.sleep(0.05)
    for call in calls:
        call.leave()
    await asyncio.gather(*calls)
    assert (bodies, caplog.text.count("ClientDisconnect")) == ([], 1)


@pytest.mark.parametrize("key", [{}, {"Idempotency-Key": "k"}])
@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize(
    ("path", "size", "allowed"),
    [("/", 100, True), ("/", 500, False), ("/more", 500, True), ("/more", 5000, False),
     ("/less", 50, False)],
)  # fmt: skip
async def test_the_frameworks_limits_apply_as_without_us(key, chunked, inside, path, size, allowed):
    app, ran = FastAPI(max_body_size=100), []

    async def write(request: Request):
        await asyncio.sleep(0.5)
        ran.append(len(await request.body()))

    app.post("/")(write)
    app.post("/more", max_body_size=1000)(write)
    app.post("/less", max_body_size=10)(write)
    if inside:
        app.add_middleware(Middleware, budget=None)
    headers = key | (CHUNKED if chunked else {"Content-Length": str(size)})
    body = [(0, b"x" * (size // 2))] * 2
    call = await Caller(
        app if inside else Middleware(app, budget=None), "POST", path, headers, body
    )
    assert (call.status, ran) == ((200, [size]) if allowed else (413, []))


def test_a_change_in_starlettes_body_limit_is_a_clear_error():
    scope = {"starlette.max_body_size": 100}
    with pytest.raises(ImportError, match=r"starlette .*total_size"), body_limit.suspended(scope):
        pass
