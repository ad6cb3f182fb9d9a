"""A write never runs twice, and only a real, whole result is replayed."""

import asyncio
import shutil
from contextlib import suppress

import httpx2
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import Response, StreamingResponse

import onbudget
from onbudget import CircuitOpen, Policy
from onbudget.middleware.idempotency.recording import HOLD
from tests.middleware.asgi import Caller
from tests.middleware.calls import TRANSACTION, Handler, call

virtual = pytest.mark.looptime
any_route = pytest.mark.parametrize("routes", [{}, TRANSACTION], ids=["plain", "transaction"])
UNKNOWN, NOT_KEPT = (500, "outcome_unknown"), (410, "response_not_kept")
KEY = {"Idempotency-Key": "k"}


@pytest.fixture(params=["alone", "in a task"])
def shop(request):
    """`shop(handler)` is an app that runs the handler in the request's task, or in its own."""

    def make(handler, **route):
        app = FastAPI()
        app.post("/orders", status_code=201, **route)(handler)
        if request.param != "alone":
            app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, go: go(request))
        return app

    return make


async def attempt(app, **request):
    """A first request. An error that the app raises goes to the server's log."""
    with suppress(Exception):
        return await call(app, key="k", **request)


async def hang():
    await asyncio.Event().wait()


@virtual
@any_route
@pytest.mark.parametrize("becomes", ["error", "nothing", 200, 500, 503])
async def test_our_cancellation_is_unknown_whatever_the_app_makes_of_it(guard, routes, becomes):
    async def app(scope, receive, send):
        with suppress(asyncio.CancelledError):
            await hang()
        if becomes == "error":
            raise RuntimeError
        if becomes != "nothing":
            await Response(status_code=becomes)(scope, receive, send)

    app = guard(app, routes=routes)
    await attempt(app)
    assert (await call(app, key="k")).problem == UNKNOWN


@virtual
@pytest.mark.parametrize("becomes", ["error", "nothing", 500])
async def test_a_transaction_that_the_server_cancels_is_unknown(guard, becomes):
    handler = Handler()

    async def app(scope, receive, send):
        with suppress(asyncio.CancelledError):
            await handler(scope, receive, send)
        if becomes == "error":
            raise RuntimeError
        if becomes != "nothing":
            await Response(status_code=becomes)(scope, receive, send)

    app = guard(app, routes=TRANSACTION)
    first = await handler.hold(attempt(app))
    first.cancel()
    await asyncio.wait([first])
    assert (await call(app, key="k")).problem == UNKNOWN


@virtual
async def test_a_transaction_that_stops_because_it_is_told_to_is_unknown(guard):
    async def like_django(scope, receive, send):
        while (await receive())["type"] != "http.disconnect":
            pass

    app = guard(like_django, routes=TRANSACTION)
    gone = asyncio.Event()
    gone.set()
    assert (await call(app, key="k", gone=gone)).status == 504
    assert (await call(app, key="k")).problem == UNKNOWN


async def under_our_deadline():
    async with onbudget.deadline(1):
        await hang()


async def under_a_timeout():
    async with asyncio.timeout(1):
        await hang()


async def in_a_group():
    async with asyncio.TaskGroup() as group:
        group.create_task(asyncio.wait_for(hang(), 1))


async def reported_as_another_error():
    try:
        await under_a_timeout()
    except TimeoutError:
        raise RuntimeError("not saved") from None


async def reported_as_a_500():
    with suppress(TimeoutError):
        await under_our_deadline()
    return Response(status_code=500)


async def reported_as_a_504():
    with suppress(TimeoutError):
        await under_a_timeout()
    return Response(status_code=504)


async def cancelled_by_the_app():
    (commit := asyncio.create_task(hang())).cancel()
    await commit


@virtual
@pytest.mark.parametrize(
    "handler",
    [
        under_our_deadline,
        under_a_timeout,
        in_a_group,
        reported_as_another_error,
        reported_as_a_500,
        reported_as_a_504,
        cancelled_by_the_app,
    ],
)
async def test_a_transaction_that_gives_up_waiting_for_its_commit_is_unknown(guard, shop, handler):
    app = guard(shop(handler), routes=TRANSACTION)
    await asyncio.wait([asyncio.create_task(attempt(app))])
    assert (await call(app, key="k")).problem == UNKNOWN


@virtual
@any_route
@pytest.mark.parametrize("status", [401, 429, 503])
async def test_a_wait_that_we_cut_counts_for_more_than_a_503_or_429(guard, shop, routes, status):
    async def handler():
        with suppress(TimeoutError):
            await under_our_deadline()
        return Response(status_code=status)

    app = guard(shop(handler), routes=routes)
    assert (await call(app, key="k")).status == status
    repeat = await call(app, key="k")
    assert (repeat.status, repeat.replayed) == (401 if status == 401 else 500, False)


@virtual
async def test_a_transaction_whose_call_timed_out_has_rolled_back(guard, shop):
    transport = httpx2.MockTransport(lambda request: hang())
    stock, runs = onbudget.AsyncClient(transport=transport, policy=Policy(timeouts=[1])), []

    async def order():
        runs.append(1)
        await stock.get("http://stock/")

    app = guard(shop(order), routes=TRANSACTION)
    assert [(await call(app, key="k")).status for _ in range(2)] == [504, 504]
    assert len(runs) == 2


def committing(seconds, fails):
    async def session():
        yield
        await asyncio.sleep(seconds)
        if fails:
            raise RuntimeError("could not commit")

    return {"dependencies": [Depends(session)]}


async def order():
    return "made"


@virtual
@any_route
@pytest.mark.parametrize("fails", [False, True])
async def test_a_repeat_waits_for_a_commit_after_the_response(guard, shop, routes, fails):
    app = guard(shop(order, **committing(1, fails)), routes=routes)
    first = Caller(app, "POST", "/orders", KEY)
    await asyncio.sleep(0.5)
    assert (first.status, first.body) == (201, b'"made"')
    repeat = await call(app, key="k")
    assert repeat.problem == UNKNOWN if fails else repeat.body == b'"made"'
    await asyncio.gather(first.task, return_exceptions=True)


@virtual
@pytest.mark.parametrize("fails", [False, True])
async def test_the_repeat_and_the_next_hop_of_a_redirect_wait_for_a_commit(guard, shop, fails):
    async def moved():
        return Response(status_code=307, headers={"location": "/next"})

    app = guard(shop(moved, **committing(1, fails)))
    first = Caller(app, "POST", "/orders", KEY)
    await asyncio.sleep(0.5)
    answers = await asyncio.gather(call(app, key="k"), call(app, "POST /next", key="k"))
    assert [answer.status for answer in answers] == ([500, 422] if fails else [307, 404])
    await asyncio.gather(first.task, return_exceptions=True)


@any_route
async def test_a_failed_commit_is_unknown_on_each_store(on_each_store, routes):
    app = FastAPI()
    app.post("/orders", **committing(0, fails=True))(order)
    app = on_each_store(app, routes=routes)
    await attempt(app)
    assert (await call(app, key="k")).problem == UNKNOWN


@virtual
@any_route
@pytest.mark.parametrize("ending", ["returns", "raises", "is cancelled"])
async def test_long_work_after_the_response_holds_no_repeat_back(guard, shop, routes, ending):
    async def later():
        await asyncio.sleep(60)
        if ending == "raises":
            raise RuntimeError

    async def order(tasks: BackgroundTasks):
        tasks.add_task(later)

    app, loop = guard(shop(order), routes=routes), asyncio.get_running_loop()
    first = asyncio.create_task(attempt(app))
    await asyncio.sleep(1)
    assert (await call(app, key="k")).replayed
    assert HOLD <= loop.time() < HOLD + 1
    if ending == "is cancelled":
        first.cancel()
    await asyncio.wait([first])
    repeat = await call(app, key="k")
    assert repeat.replayed if ending == "returns" else repeat.problem == UNKNOWN


@pytest.mark.parametrize("answered", [False, True])
async def test_a_transaction_that_dies_runs_again_unless_it_had_answered(guard, tmp_path, answered):
    def crash():  # A copy of the store has no living holder.
        shutil.copytree(tmp_path / "before", tmp_path / "after")

    async def app(scope, receive, send):
        if not answered:
            crash()
        await Response()(scope, receive, send)

    async def crash_at_the_first_byte(message):
        if answered and message["type"] == "http.response.start":
            crash()

    options = {"routes": TRANSACTION, "name": "shop"}
    dying = guard(app, store_dir=str(tmp_path / "before"), **options)
    await call(lambda scope, receive, _: dying(scope, receive, crash_at_the_first_byte), key="k")
    repeat = await call(guard(Handler(), store_dir=str(tmp_path / "after"), **options), key="k")
    assert repeat.problem == UNKNOWN if answered else repeat.body == b"run 1"


async def test_an_error_that_the_framework_sent_and_raised_again_is_replayed(guard, shop):
    async def order():
        raise ZeroDivisionError

    await attempt(app := guard(shop(order)))
    repeat = await call(app, key="k")
    assert (repeat.status, repeat.body, repeat.replayed) == (500, b"Internal Server Error", True)


def streaming(rows, error=None, **response):
    async def produce():
        for _ in range(rows):
            await asyncio.sleep(1)
            yield b"x"
        if error:
            raise error

    async def handler():
        return StreamingResponse(produce(), **response)

    return handler


@virtual
@any_route
@pytest.mark.parametrize("rows", [3, 30])
async def test_a_stream_that_we_stopped_is_not_replayed(guard, shop, routes, rows):
    app, gone = guard(shop(streaming(rows)), routes=routes), asyncio.Event()
    gone.set()
    await attempt(app, gone=gone)
    repeat = await call(app, key="k")
    assert repeat.body == b"xxx" if rows == 3 else repeat.problem == NOT_KEPT


@virtual
@pytest.mark.parametrize("rows", [3, 30])
async def test_a_stream_whose_server_raises_on_disconnect_is_not_replayed(guard, shop, rows):
    app = guard(shop(streaming(rows)))

    async def gone(message):
        raise ConnectionResetError

    await attempt(lambda scope, receive, _: app(scope, receive, gone), asgi={"spec_version": "2.4"})
    repeat = await call(app, key="k")
    assert repeat.body == b"xxx" if rows == 3 else repeat.problem == NOT_KEPT


@virtual
@pytest.mark.parametrize(
    ("handler", "problem"),
    [
        (streaming(2, headers={"content-length": "3"}), NOT_KEPT),
        (streaming(2, RuntimeError(), status_code=400), NOT_KEPT),
        (streaming(2, RuntimeError()), UNKNOWN),
    ],
)
async def test_an_incomplete_stream_is_not_replayed(guard, shop, handler, problem):
    await attempt(app := guard(shop(handler)))
    assert (await call(app, key="k")).problem == problem


async def test_a_commit_that_fails_after_a_response_too_large_to_keep_is_unknown(guard):
    async def app(scope, receive, send):
        await receive()
        await Response("large")(scope, receive, send)
        await receive()
        raise RuntimeError

    app = guard(app, max_keyed_response=1)
    await asyncio.gather(Caller(app, "POST", "/orders", KEY).task, return_exceptions=True)
    assert (await call(app, key="k")).problem == UNKNOWN


@pytest.mark.parametrize("error", [CircuitOpen(), HTTPException(409, headers={"Retry-After": "1"})])
async def test_a_failure_that_is_final_names_no_time_to_retry(guard, shop, error):
    async def order():
        raise error

    app = guard(shop(order))
    for _ in range(2):
        headers = (await call(app, key="k")).headers
        assert headers["x-should-retry"] == "false"
        assert not {"retry-after", "retry-after-ms"} & headers.keys()
