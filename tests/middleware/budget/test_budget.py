import asyncio
import gc
import threading

import httpx2
import pytest
from fastapi import FastAPI
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

import onbudget
from onbudget import DeadlineExceeded, Middleware, Policy, deadline, remaining
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.context import CONTEXT
from tests.middleware.asgi import Caller

virtual = pytest.mark.looptime


@pytest.fixture(params=["inside", "outside", "over a task-spawning middleware"])
def guard(request):
    """Guard a handler, with our middleware on either side of the framework's error handler."""

    def make(handler, **options):
        app = Starlette(routes=[Route("/{path:path}", handler, methods=["GET", "POST"])])
        if request.param == "outside":
            return Middleware(app, **options)
        if request.param != "inside":
            app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, go: go(request))
        app.add_middleware(Middleware, **options)
        return app

    return make


def sleeper(seconds, events):
    async def handler(request):
        events.append(remaining())
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            events.append(("cancelled", round(asyncio.get_running_loop().time(), 6)))
            raise
        events.append(("finished", remaining()))
        return Response()

    return handler


async def time_left(request):
    return JSONResponse(remaining())


@virtual
async def test_a_read_is_cancelled_when_its_budget_ends(guard):
    events = []
    call = await Caller(guard(sleeper(5, events), budget=0.8))
    assert (call.status, call.answered_at, events) == (504, 0.8, [0.8, ("cancelled", 0.8)])
    assert call.headers["content-type"] == "application/problem+json"
    assert call.json()["status"] == 504


@virtual
async def test_a_read_is_cancelled_when_its_caller_leaves(guard):
    events = []
    call = Caller(guard(sleeper(5, events)))
    await asyncio.sleep(1)
    call.leave()
    await call
    assert (call.status, events) == (499, [10, ("cancelled", 1)])


@virtual
async def test_a_write_keeps_running_while_its_caller_gets_504(guard):
    events = []
    call = await Caller(guard(sleeper(5, events), budget=0.8), "POST")
    assert (call.status, call.answered_at, events) == (504, 0.8, [0.8, ("finished", 0)])


@virtual
async def test_a_write_is_cancelled_after_its_overrun(guard):
    events = []
    await Caller(guard(sleeper(60, events), budget=1, overrun=2), "POST")
    assert events == [1, ("cancelled", 3)]


@virtual
async def test_a_write_ignores_its_callers_short_deadline_and_disconnect(guard):
    async def handler(request):
        await request.body()
        await asyncio.sleep(1)
        return JSONResponse([remaining(), await request.is_disconnected()])

    call = Caller(guard(handler, budget=3), "POST", headers={"Request-Timeout-Ms": "100"})
    await asyncio.sleep(0.5)
    call.leave()
    assert (await call).json() == [2, False]


@virtual
@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_request_that_has_expired_already_never_runs(guard, method):
    events = []
    for options, headers in [({}, {"Request-Timeout-Ms": "0"}), ({"budget": 0}, {})]:
        call = await Caller(guard(sleeper(0, events), **options), method, headers=headers)
        assert (call.status, events) == (504, [])


@virtual
@pytest.mark.parametrize(
    ("headers", "left"),
    [
        ({"Request-Timeout-Ms": "250"}, 0.25),
        ({"Request-Timeout-Ms": "60000"}, 2),
        ({"Request-Timeout-Ms": "-1"}, 2),
        ({"Request-Timeout-Ms": "900", "grpc-timeout": "500m"}, 0.5),
        ({"x-envoy-expected-rq-timeout-ms": "0"}, 2),
    ],
)
async def test_an_inbound_deadline_only_shortens(guard, headers, left):
    assert (await Caller(guard(time_left, budget=2), headers=headers)).json() == left


@virtual
async def test_routes_have_their_own_budgets(guard):
    routes = {
        "GET /reports/{id}": {"budget": 8},
        "/reports/all": {"budget": "none"},
        "POST /files/{rest:path}": {"budget": "30s"},
    }
    app = guard(time_left, budget=1, routes=routes)
    requests = [
        "GET /reports/7/",
        "POST /reports/7",
        "GET /reports/all",
        "POST /files/a/b",
        "GET /",
    ]
    assert [(await Caller(app, *line.split())).json() for line in requests] == [8, 1, None, 30, 1]


@virtual
async def test_a_request_does_not_inherit_the_context_that_the_server_carried_over(guard):
    with deadline(0):
        assert (await Caller(guard(time_left, budget=2))).json() == 2


@virtual
async def test_waiting_for_the_body_is_not_counted(guard):
    async def handler(request):
        await asyncio.sleep(0.25)
        return JSONResponse([(await request.body()).decode(), remaining()])

    call = await Caller(guard(handler, budget=1), "POST", body=[(3, b"a"), (3, b"b")])
    assert call.json() == ["ab", 0.75]


@virtual
async def test_the_watch_for_a_disconnect_does_not_eat_a_reads_body(guard):
    async def handler(request):
        await asyncio.sleep(0.5)
        return Response(await request.body())

    chunks = [(0.001, bytes([n]) * 30_000) for n in range(6)]
    assert (await Caller(guard(handler), body=chunks)).body == b"".join(c for _, c in chunks)


@virtual
async def test_work_that_outlives_the_response_is_free(guard):
    seen = []

    async def later():
        await asyncio.sleep(5)
        seen.append(remaining())

    async def stream():
        await later()
        yield b"late"

    async def handler(request):
        handler.task = asyncio.create_task(later())
        await asyncio.sleep(0.5)
        return StreamingResponse(stream(), background=BackgroundTask(later))

    call = await Caller(guard(handler, budget=1))
    assert (call.status, call.body, seen) == (200, b"late", [None] * 3)


@virtual
async def test_a_quick_request_creates_no_task():
    async def app(scope, receive, send):
        await asyncio.sleep(0.005)
        await JSONResponse(len(asyncio.all_tasks()))(scope, receive, send)

    assert (await Caller(Middleware(app, shedding=False))).json() == len(asyncio.all_tasks()) + 1


@virtual
async def test_the_servers_own_cancellation_gets_through(guard):
    call = Caller(guard(sleeper(5, [])))
    await asyncio.sleep(1)
    call.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_thread_keeps_its_slot_while_its_caller_gets_504_on_time(guard, method):
    release, seen = threading.Event(), []

    def handler(request):
        release.wait(30)
        seen.append(remaining())
        return Response()

    app = guard(handler, budget=1, overrun=0, max_concurrency=1)
    call = Caller(app, method)
    while call.status is None:
        await asyncio.sleep(0.01)
    await asyncio.sleep(0.05)
    assert (call.status, (await Caller(app)).json()["reason"]) == (504, "max_concurrency")
    release.set()
    await call
    assert seen == [0]


@virtual
async def test_requests_that_share_a_timer_each_end_on_their_own_time():
    app = Middleware(Starlette(routes=[Route("/", sleeper(5, []))]), budget=1)
    calls = [Caller(app), Caller(app, headers={"Request-Timeout-Ms": "2"})]
    await asyncio.sleep(0.001)
    calls.append(Caller(app))
    assert [call.answered_at for call in await asyncio.gather(*calls)] == [1, 0.002, 1.001]


@virtual
async def test_a_request_that_reaches_the_budget_layer_late_still_gets_a_timer():
    async def after_a_slow_rate_limit(scope, receive, send):
        await asyncio.sleep(float(scope["path"][1:]))
        await inner(scope, receive, send)

    app = Middleware(Starlette(routes=[Route("/{any}", sleeper(5, []))]), budget=1)
    inner, app._chain = app._chain, after_a_slow_rate_limit
    calls = await asyncio.gather(Caller(app, path="/0"), Caller(app, path="/0.05"))
    assert [(call.status, call.answered_at) for call in calls] == [(504, 1), (504, 1)]


@virtual
@pytest.mark.parametrize(
    ("method", "states"),
    [
        ("GET", "RUNNING STOPPING STOPPING STOPPING RESPONDING FINISHED"),
        ("POST", "RUNNING CALLER_LEFT OVERRUNNING STOPPING RESPONDING FINISHED"),
    ],
)
async def test_the_states_follow_their_table(method, states):
    async def app(scope, receive, send):
        budget = scope[CONTEXT].budget
        with onbudget.detached():
            for _ in range(4):
                seen.append(budget.state.name)
                await asyncio.sleep(1)
        for kind in ("start", "body"):
            await send({"type": f"http.response.{kind}", "status": 200})
            seen.append(budget.state.name)

    seen, call = [], Caller(Middleware(app, budget=1.5, overrun=1), method)
    await asyncio.sleep(0.5)
    call.leave()
    await call
    assert seen == states.split()


@virtual
async def test_an_inner_middleware_keeps_its_own_budget(guard):
    events = []
    call = await Caller(Middleware(guard(sleeper(2, events), budget=3), budget=1))
    assert (call.status, events[0]) == (200, 3)


class TestErrorsThatTheHandlerDoesNotCatch:
    @staticmethod
    def calling(dependency, policy=None):
        client = onbudget.AsyncClient(transport=httpx2.MockTransport(dependency), policy=policy)

        async def handler(request):
            reply = await client.get("http://inventory.internal/")
            return Response(status_code=502 if reply.is_error else 200)

        return handler

    @staticmethod
    async def hang(request):
        await asyncio.sleep(60)

    @staticmethod
    async def refuse(request):
        raise httpx2.ConnectError("refused")

    @virtual
    async def test_they_become_504_502_and_503(self, guard):
        late = await Caller(guard(self.calling(self.hang, Policy(timeouts=[1, 1]))))
        app = guard(self.calling(self.refuse))
        broken = await Caller(app)
        for _ in range(50):
            shut = await Caller(app)
        assert [call.status for call in (late, broken, shut)] == [504, 502, 503]
        assert late.headers["x-should-retry"] == broken.headers["x-should-retry"] == "false"
        assert shut.headers["retry-after"] == "1"
        assert b"inventory" not in late.body + broken.body + shut.body

    @virtual
    async def test_so_does_a_group_of_them(self, guard):
        async def handler(request):
            async with asyncio.TaskGroup() as group:
                group.create_task(self.calling(self.refuse)(request))

        assert (await Caller(guard(handler))).status == 502

    @virtual
    async def test_spent_retries_mark_the_handlers_own_5xx(self, guard):
        call = await Caller(guard(self.calling(lambda request: httpx2.Response(503))))
        assert (call.status, call.headers["x-should-retry"]) == (502, "false")

    @virtual
    async def test_a_callers_short_deadline_does_not_forbid_its_retry(self, guard):
        async def handler(request):
            with deadline(0.5):
                await self.calling(self.hang, Policy(timeouts=[0.2, 1]))(request)

        call = await Caller(guard(handler))
        assert (call.status, "x-should-retry" in call.headers) == (504, False)

    @virtual
    async def test_so_does_an_sdks_error_around_one(self, guard):
        class SdkError(Exception):
            pass

        async def handler(request):
            try:
                await self.calling(self.hang)(request)
            except DeadlineExceeded as error:
                raise SdkError from error

        assert (await Caller(guard(handler))).status == 504

    @virtual
    async def test_the_users_own_timeout_stays_a_500(self, guard):
        async def handler(request):
            try:
                await self.calling(self.hang)(request)
            except DeadlineExceeded:
                raise TimeoutError("mine") from None

        call = Caller(guard(handler))
        with pytest.raises(TimeoutError, match="mine"):
            await call
        assert call.status == 500


async def test_probes_are_answered_unless_the_app_wants_to(guard):
    for path in ("/livez", "/readyz"):
        assert (await Caller(guard(time_left, budget=0), path=path)).body == b"ok\n"
        assert (await Caller(guard(time_left, probes=False), path=path)).body == b"null"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"bugdet": 1}, "Did you mean 'budget'"),
        ({"budget": -1}, "at least zero"),
        ({"burst": 5}, "without rate"),
        ({"rate": 0}, "rate = 0 is not valid"),
        ({"routes": {"reports": {}}}, "is not a route"),
        ({"routes": {"/x": {"budget": "8"}}}, "has no unit"),
    ],
)
def test_bad_arguments_are_refused(options, cause):
    with pytest.raises(onbudget.ConfigError, match=cause):
        Middleware(Starlette(), **options)


async def test_a_request_leaves_nothing_for_the_garbage_collector():
    def budgets():
        return sum(type(found) is Budget for found in gc.get_objects())

    app = Middleware(Response())
    await Caller(app)
    gc.collect()
    gc.disable()
    try:
        before = budgets()  # The errors that other tests are given keep their requests alive.
        await Caller(app)
        assert budgets() == before
    finally:
        gc.enable()


@virtual
async def test_a_write_that_fails_after_its_504_does_not_reach_the_server(guard, caplog):
    async def handler(request):
        await asyncio.sleep(2)
        raise KeyError("late")

    assert (await Caller(guard(handler, budget=1), "POST")).status == 504
    assert "KeyError: 'late'" in caplog.text


@virtual
async def test_a_write_gets_its_body_though_it_reads_it_after_its_caller_has_left(guard):
    async def handler(request):
        await asyncio.sleep(0.1)
        return Response(await request.body())

    call = Caller(guard(handler), "POST", headers={"Content-Length": "5"}, body=[(0, b"order")])
    await asyncio.sleep(0.05)
    call.leave()
    assert (await call).body == b"order"


@virtual
@pytest.mark.parametrize(("steps", "done"), [(4, 4), (100, 10)])
async def test_a_streaming_write_has_its_overrun_to_finish(steps, done):
    async def work():
        for _ in range(steps):
            await asyncio.sleep(0.99)
            yield b"x"

    call = Caller(Middleware(StreamingResponse(work())), "POST")
    await asyncio.sleep(0.5)
    call.leave()
    assert (await call).body == b"x" * done


@virtual
async def test_a_reads_wait_for_its_body_is_not_counted_either(guard):
    async def handler(request):
        return Response(await request.body())

    assert (await Caller(guard(handler, budget=1), body=[(3, b"a"), (3, b"b")])).body == b"ab"


async def test_probes_are_found_under_a_root_path():
    app = Middleware(Response(status_code=404))
    assert (await Caller(app, path="/api/readyz", root_path="/api")).status == 200
    assert (await Caller(app, path="/other/readyz")).status == 404


@pytest.mark.looptime
async def test_the_suggested_route_key_matches_a_path_with_slashes(caplog):
    app = FastAPI()

    @app.get("/files/{rest:path}")
    async def files():
        await asyncio.sleep(5)

    assert (await Caller(Middleware(app, budget=1), path="/files/a/b")).status == 504
    assert '[routes."GET /files/{rest:path}"]' in caplog.text
