import asyncio
import itertools
import json
import threading

import pytest
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from onbudget import CircuitOpen, Middleware
from onbudget.middleware.idempotency.fingerprint import read_key
from tests.conftest import eventually
from tests.middleware.calls import TRANSACTION, Handler, call, client_for


async def test_duplicates_at_once_and_later_get_the_first_answer(on_each_store):
    handler = Handler(headers=[(b"set-cookie", b"a=1"), (b"set-cookie", b"b=2")])
    one, other = on_each_store(handler), on_each_store(handler)
    first = await handler.hold(call(one, key="k"))
    waiting = asyncio.gather(*(call(app, key="k") for app in (one, other) * 3))
    await asyncio.sleep(0.03)
    handler.gate.set()
    first = await first
    assert not first.replayed
    for repeat in [*await waiting, await call(other, key='"k"')]:
        assert (repeat.status, repeat.body) == (201, b"run 1")
        assert repeat.fields == [*first.fields, (b"idempotent-replayed", b"true")]
    assert (await call(one, key="another")).body == b"run 2"


async def test_only_writes_with_a_key_are_guarded(guard):
    app, off = guard(handler := Handler()), guard(handler, idempotency=False)
    for _ in range(2):
        await call(app)
        await call(app, "GET /orders", key="k")
        await call(off, key="k")
        for method in ("PUT", "PATCH", "DELETE"):
            await call(app, f"{method} /orders", key=method)
    assert handler.runs == 9


async def test_the_handler_gets_the_whole_body(guard):
    async def echo(request):
        return Response(await request.body())

    app = guard(Starlette(routes=[Route("/orders", echo, methods=["POST"])]))
    assert (await call(app, key="k", body=[b"a", b"", b"bc"])).body == b"abc"
    assert (await call(app, key="k", body=b"abc")).replayed


@pytest.mark.looptime
@pytest.mark.parametrize(("headers", "limit"), [({}, 5), ({"request-timeout-ms": "3000"}, 3)])
async def test_a_duplicate_gets_409_just_before_its_time_is_up(guard, headers, limit):
    app, loop = guard(handler := Handler(), budget=5), asyncio.get_running_loop()
    first = await handler.hold(call(app, key="k"))
    began = loop.time()
    repeat = await call(app, key="k", headers=headers)
    assert limit - 0.1 < loop.time() - began < limit
    assert repeat.problem == (409, "key_in_flight")
    assert "retry-after" in repeat.headers
    handler.gate.set()
    await first


@pytest.mark.parametrize(
    "change",
    [
        {"target": "PATCH /orders?a=1"},
        {"target": "POST /refunds?a=1"},
        {"target": "POST /orders?a=2"},
        {"target": "POST /orders?a=", "body": b"1x"},
        {"body": b"y"},
        {"headers": {}},
        {"headers": {"authorization": "Bearer new"}},
        *(
            {"headers": {"authorization": "Bearer old", name: "1"}}
            for name in ("cookie", "x-api-key", "x-auth-token", "apikey", "x-user-id")
        ),
    ],
)
async def test_a_key_reused_for_another_request_or_caller_gets_422(guard, change):
    app = guard(handler := Handler())
    request = {"target": "POST /orders?a=1", "key": "k", "body": b"x"}
    request["headers"] = {"authorization": "Bearer old"}
    first = await handler.hold(call(app, **request))
    assert (await call(app, **request | change)).problem == (422, "key_reused")
    handler.gate.set()
    await first
    assert (await call(app, **request | change)).problem == (422, "key_reused")
    assert handler.runs == 1


async def test_what_differs_between_attempts_does_not_matter(guard):
    async with client_for(guard(handler := Handler())) as client:
        for n, content in enumerate([b"same", b"same", b"other"]):
            headers = {"idempotency-key": "k", "user-agent": f"v{n}", "traceparent": str(n)}
            reply = await client.post(f"http://10.0.0.{n}/", files={"f": content}, headers=headers)
            assert reply.status_code == [201, 201, 422][n]
    assert handler.runs == 1


async def test_named_callers_have_their_own_keys_and_may_refresh_a_token(guard, tmp_path):
    app = guard(Handler(), caller_header="X-Account", store_dir=str(tmp_path))

    async def order(account, token):
        headers = {"authorization": token} | ({"x-account": account} if account else {})
        return await call(app, "POST /orders?secret-q", "k", b"secret-body", headers)

    assert (await order("secret-ann", "secret-1")).body == b"run 1"
    assert (await order("secret-bob", "secret-1")).body == b"run 2"
    assert (await order("secret-ann", "secret-2")).body == b"run 1"
    assert (await order(None, "secret-1")).body == b"run 3"
    assert (await order(None, "secret-2")).status == 422
    await app.aclose()
    stored = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert b"run 3" in stored
    assert b"secret" not in stored


async def test_outer_middleware_does_not_change_what_is_stored(guard):
    handler = Handler(headers=[(b"content-length", b"5000")], body=b"x" * 5000)
    app = GZipMiddleware(guard(handler))
    for _ in range(2):
        zipped = await call(app, key="k", headers={"accept-encoding": "gzip"})
        assert zipped.headers["content-encoding"] == "gzip"
    plain = await call(app, key="k")
    assert (plain.body, plain.headers["content-length"]) == (b"x" * 5000, "5000")
    assert "content-encoding" not in plain.headers


@pytest.mark.parametrize("status", [401, 403, 405, 429, 503])
async def test_an_answer_that_means_nothing_was_done_frees_the_key(on_each_store, status):
    app = on_each_store(handler := Handler(status))
    assert "x-should-retry" not in (await call(app, key="k")).headers
    handler.status = 201
    assert (await call(app, key="k", headers={"authorization": "now"})).body == b"run 2"


async def test_a_waiting_duplicate_runs_when_the_key_is_freed(guard):
    app = guard(handler := Handler(503))
    first = await handler.hold(call(app, key="k"))
    second = asyncio.create_task(call(app, key="k"))
    await asyncio.sleep(0.02)
    handler.gate.set()
    assert [(await first).body, (await second).body] == [b"run 1", b"run 2"]


@pytest.mark.looptime
async def test_our_own_refusals_do_not_use_up_the_key(guard):
    app = guard(Handler(), rate=0.1, burst=1)
    await call(app)
    assert (await call(app, key="k")).status == 429
    await asyncio.sleep(10)
    assert (await call(app, key="k", headers={"request-timeout-ms": "0"})).status == 504
    await asyncio.sleep(10)
    assert (await call(app, key="k", body=[b"half", {"type": "http.disconnect"}])).status == 499
    await asyncio.sleep(10)
    assert (await call(app, key="k")).body == b"run 2"


@pytest.mark.parametrize(
    "failure",
    [{"status": s} for s in (400, 404, 409, 422, 500, 502)] + [{"error": CircuitOpen()}],
)
async def test_other_failures_are_final_unless_the_route_is_a_transaction(guard, failure):
    app = guard(handler := Handler(**failure))
    first, repeat = await call(app, key="k"), await call(app, key="k")
    assert (repeat.status, repeat.body, handler.runs) == (first.status, first.body, 1)
    assert first.headers["x-should-retry"] == repeat.headers["x-should-retry"] == "false"

    app = guard(handler := Handler(**failure), routes=TRANSACTION)
    for _ in range(2):
        assert "x-should-retry" not in (await call(app, key="k")).headers
    assert handler.runs == 2


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("routes", [{}, TRANSACTION])
async def test_an_exception_is_a_failure_like_any_other(guard, inside, routes):
    app, runs = FastAPI(), []

    @app.post("/orders")
    async def order():
        runs.append(1)
        raise ZeroDivisionError

    if inside:
        app.add_middleware(Middleware, routes=routes)
    async with client_for(app if inside else guard(app, routes=routes)) as client:
        replies = [await client.post("/orders", headers={"idempotency-key": "k"}) for _ in "12"]
    assert [reply.status_code for reply in replies] == [500, 500]
    assert len(runs) == (2 if routes else 1)
    assert replies[1].headers.get("x-should-retry") == (None if routes else "false")


@pytest.mark.parametrize("path", ["/orders/", "/orders", "/moved"])
async def test_a_key_follows_redirects_and_no_hop_runs_twice(guard, path):
    runs = []

    async def hop(request):
        runs.append(request.url.path)
        return Response("made") if request.url.path == "/orders" else RedirectResponse("/orders")

    routes = [Route(route, hop, methods=["POST"]) for route in ("/orders", "/moved")]
    async with client_for(guard(Starlette(routes=routes))) as client:
        for _ in range(2):
            assert (await client.post(path, headers={"idempotency-key": "k"})).text == "made"
    assert runs == ["/moved"] * (path == "/moved") + ["/orders"]


@pytest.mark.looptime
@pytest.mark.parametrize("nested", [False, True])
async def test_a_write_runs_on_after_its_504_and_its_real_result_is_kept(guard, nested):
    app = guard(handler := Handler(), budget=3, name=f"late-{nested}")
    app = guard(app, name=f"late-{nested}") if nested else app
    first = await handler.hold(call(app, key="k", gone=(gone := asyncio.Event())))
    gone.set()
    await asyncio.sleep(4)
    handler.gate.set()
    assert (await first).status == 504
    assert (await call(app, key="k")).body == b"run 1"


@pytest.mark.looptime
@pytest.mark.parametrize("routes", [{}, TRANSACTION])
async def test_a_write_cut_off_by_overrun_is_unknown(guard, routes):
    app = guard(handler := Handler(), budget=3, overrun=1, routes=routes)
    assert (await (await handler.hold(call(app, key="k")))).status == 504
    handler.gate.set()
    repeat = await call(app, key="k")
    assert repeat.problem == (500, "outcome_unknown")
    assert (repeat.headers["x-should-retry"], handler.runs) == ("false", 1)


async def test_a_thread_holds_its_key_past_overrun(guard):
    inner, gate, runs = FastAPI(), threading.Event(), []

    @inner.post("/orders")
    def order():
        runs.append(1)
        return gate.wait(20)

    app = guard(inner, budget=0.5, overrun=0.01, routes=TRANSACTION)
    await call(app, "POST /warm-up", key="warm")
    first = asyncio.create_task(call(app, key="k"))
    await asyncio.to_thread(eventually, lambda: runs)
    await asyncio.sleep(0.3)
    assert (await call(app, key="k")).status in (409, 504)
    gate.set()
    assert (await first).status == 504
    assert ((await call(app, key="k")).body, runs) == (b"true", [1])


@pytest.mark.looptime
@pytest.mark.parametrize("chunks", [3, 10**9])
async def test_a_stream_outlives_its_caller_but_not_forever(guard, chunks):
    async def slowly():
        for _ in range(chunks):
            await asyncio.sleep(1)
            yield b"x"

    app, gone = guard(StreamingResponse(slowly())), asyncio.Event()
    gone.set()
    await call(app, key="k", gone=gone)
    repeat = await call(app, key="k")
    assert repeat.body == b"xxx" if chunks == 3 else repeat.problem == (410, "response_not_kept")


async def test_a_file_is_replayed_though_the_server_could_send_it_by_path(guard, tmp_path):
    (tmp_path / "receipt").write_text("paid")
    app = guard(FileResponse(tmp_path / "receipt"))
    await call(app, key="k", extensions={"http.response.pathsend": {}})
    assert (await call(app, key="k")).body == b"paid"


async def test_a_cancelled_request_leaves_its_key_free_or_accounted_for(on_each_store):
    app = on_each_store(handler := Handler())
    for step in range(40):
        key, before = str(step), handler.runs
        task = asyncio.create_task(call(app, key=key))
        for _ in range(step):
            await asyncio.sleep(0.0001 if step % 2 else 0)
        task.cancel()
        await asyncio.wait([task])
        assert (await call(app, key=key)).status == 201
        assert handler.runs == before + 1


async def test_a_route_can_require_a_key(guard):
    app = guard(Handler(), routes={"/orders": {"require_key": True}})
    assert (await call(app)).problem == (400, "key_missing")
    assert (await call(app, "GET /orders")).status == (await call(app, key="k")).status == 201


@pytest.mark.parametrize("key", ["", '""', '"open', '"a"b', "k" * 256, "k" * 9999, "é", "a\tb"])
async def test_a_malformed_key_gets_400(guard, key):
    assert (await call(guard(Handler()), key=key)).problem == (400, "key_malformed")


def test_two_keys_are_malformed_unless_they_agree():
    assert read_key([b"a", b"b"]) is None
    assert read_key([b"a", b' "a" ']) == "a"
    assert read_key([b"k" * 255]) == "k" * 255


@given(st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=255))
def test_any_quoted_key_is_read_back(key):
    assert read_key([json.dumps(key).encode()]) == key


async def test_a_request_past_the_limit_is_refused_before_it_runs(guard):
    app = guard(handler := Handler(), max_keyed_request=1000)
    endless = await call(app, key="k", body=itertools.repeat(b"x" * 100))
    declared = await call(app, key="k", headers={"content-length": "1001"})
    assert endless.problem == declared.problem == (413, "request_too_large")
    assert handler.runs == 0
    assert (await call(app, key="k", body=b"x" * 1000)).status == 201


@pytest.mark.parametrize("routes", [{}, TRANSACTION])
async def test_the_repeat_of_a_response_past_the_limit_gets_410(on_each_store, routes):
    app = on_each_store(handler := Handler(body=b"x" * (2**20 + 1)), routes=routes)
    assert len((await call(app, key="k")).body) == 2**20 + 1
    repeat = await call(app, key="k")
    assert (repeat.problem, handler.runs) == ((410, "response_not_kept"), 1)
    assert b"201" in repeat.body
    handler.body = b"x" * 2**20
    await call(app, key="fits")
    assert (await call(app, key="fits")).body == handler.body


async def test_apps_built_in_tests_start_with_no_keys(guard):
    for _ in range(2):
        app = guard(Handler(), rate=0.001)
        answer = await call(app, key="k")
        assert (answer.status, answer.replayed) == (201, False)


async def test_a_transaction_whose_thread_outlives_overrun_is_not_run_again(guard):
    inner, gate, runs = FastAPI(), threading.Event(), []
    inner.middleware("http")(lambda request, go: go(request))  # The handler gets its own task.

    @inner.post("/orders")
    def order():
        runs.append(1)
        return gate.wait(20)

    app = guard(inner, budget=1, overrun=0.01, routes=TRANSACTION)
    await call(app, "POST /warm-up", key="warm")
    first = asyncio.create_task(call(app, key="k"))
    await asyncio.to_thread(eventually, lambda: runs)
    await asyncio.sleep(1.1)
    gate.set()
    await first
    assert ((await call(app, key="k")).replayed, runs) == (True, [1])


async def test_an_inner_middleware_keeps_its_own_callers_apart(guard):
    app = guard(guard(Handler(), caller_header="x-account", name="inner"), name="outer")
    answers = [await call(app, key="k", headers={"x-account": who}) for who in ("a", "b", "a")]
    assert [answer.body for answer in answers] == [b"run 1", b"run 2", b"run 1"]


async def test_a_handlers_redirect_to_its_own_path_with_another_query_is_kept(guard):
    app = guard(handler := Handler(307, [(b"location", b"/orders?added=1")]))
    assert [(await call(app, key="k")).replayed for _ in range(2)] == [False, True]
    assert handler.runs == 1
