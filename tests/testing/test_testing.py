import asyncio
import threading
import time
from collections import Counter

import httpx2
import pytest
import uvloop
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import onbudget
from onbudget import Policy
from onbudget.planner import build_scenario
from onbudget.testing import FaultyApp, FaultyTransport, inject, virtual_time

URL = "http://inventory/stock"
LADDER = Policy(timeouts=[0.05, 1.1, 1.1], backoff=0)
TWO_KINDS = build_scenario(
    {
        "requests": [{"share": 0.75, "latency": "30ms"}, {"share": 0.25, "latency": "1s"}],
        "faults": [{"rate": 0.1, "delay": "2s"}],
    }
)


def always(latency="10ms", **fault):
    faults = [{"rate": 1, **fault}] if fault else []
    return build_scenario({"requests": [{"latency": latency}], "faults": faults})


def sync_times(transport, calls):
    client, times = onbudget.Client(policy=LADDER, transport=transport), []
    with virtual_time() as elapsed:
        for _ in range(calls):
            began = elapsed()
            try:
                client.get(URL)
            except onbudget.DeadlineExceeded:
                assert elapsed() - began == pytest.approx(2.25)
            times.append(round(elapsed() - began, 4))
    return times


def test_a_call_keeps_its_kind_on_every_attempt():
    transport = FaultyTransport(TWO_KINDS)
    times = Counter(sync_times(transport, 1000))
    assert set(times) <= {0.03, 0.08, 1.05, 1.18, 2.15, 2.25}
    assert times[1.05] == pytest.approx(225, abs=40)  # Drawn afresh, it would be 73.
    assert transport.attempts == pytest.approx(1357, abs=50)


async def test_async_calls_meet_the_same_faults_as_sync_ones_and_a_seed_fixes_them():
    client, times = onbudget.AsyncClient(policy=LADDER, transport=FaultyTransport(TWO_KINDS)), []
    with virtual_time() as elapsed:
        for _ in range(100):
            began = elapsed()
            await asyncio.gather(client.get(URL), return_exceptions=True)
            times.append(round(elapsed() - began, 4))
    assert times == sync_times(FaultyTransport(TWO_KINDS), 100)
    assert times != sync_times(FaultyTransport(TWO_KINDS, seed=1), 100)


def test_any_httpx2_client_meets_errors_statuses_and_its_own_timeout():
    def get(scenario):
        transport = FaultyTransport(scenario, lambda request: httpx2.Response(200, text="7"))
        with httpx2.Client(transport=transport, timeout=5) as client:
            return client.get(URL)

    with virtual_time() as elapsed:
        assert get(always()).text == "7"
        assert get(always(status=429, delay="1s")).status_code == 429
        with pytest.raises(httpx2.ReadError):
            get(always(error=True))
        with pytest.raises(httpx2.ReadTimeout):
            get(always("1h"))
        assert elapsed() == 6.01


def test_inject_leaves_a_client_as_it_found_it():
    client = onbudget.Client(transport=httpx2.MockTransport(lambda _: httpx2.Response(204)))
    with virtual_time(), inject(client, always(status=500)), pytest.raises(onbudget.CircuitOpen):
        for _ in range(100):
            assert client.get(URL).status_code == 500
    assert client.get(URL).status_code == 204


def test_inject_refuses_what_it_cannot_reach():
    with pytest.raises(onbudget.ConfigError, match="httpx2"), inject(object(), always()):
        pass


def service(handler):
    app = Starlette(routes=[Route("/stock", handler, methods=["GET", "POST"])])
    app.add_middleware(onbudget.Middleware, budget=60)
    return app


def test_an_app_under_a_test_client_runs_out_of_its_budget_at_once():
    inventory = onbudget.AsyncClient(policy=Policy(total=600))

    async def stock(request):
        return PlainTextResponse((await inventory.get(URL)).text)

    with virtual_time() as elapsed, inject(inventory, always("1h")):
        assert TestClient(service(stock)).get("/stock").status_code == 504
    assert elapsed() == 60


async def test_the_clock_waits_for_threads():
    def reserve(request):
        threading.Event().wait(0.05)  # Real work, in a thread, as is storing the key.
        time.sleep(7)
        return PlainTextResponse("reserved")

    app = FaultyApp(service(reserve), always("2s"))
    policy = Policy(total=60, idempotency_keys=True)
    client = onbudget.AsyncClient(policy=policy, transport=httpx2.ASGITransport(app))
    with virtual_time() as elapsed:
        assert (await client.post(URL)).text == "reserved"
    assert (elapsed(), app.attempts) == (9, 1)


async def test_a_faulty_app_fails_before_the_work():
    for fault in ({"status": 503}, {"error": True}):
        app = FaultyApp(service(lambda request: 1 / 0), always(**fault))
        client = onbudget.AsyncClient(transport=httpx2.ASGITransport(app))
        with virtual_time():
            (outcome,) = await asyncio.gather(client.get(URL), return_exceptions=True)
        assert isinstance(outcome, httpx2.ReadError) or outcome.status_code == 503
        assert app.attempts == 3


def broken_app():
    return FaultyApp(service(lambda request: PlainTextResponse("")), always(error=True))


def test_a_served_faulty_app_breaks_its_connections(serve):
    server = serve(f"{__name__}:broken_app", "--factory")
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"{server.url}/stock", timeout=20)


def test_a_background_thread_sleeps_in_earnest_and_the_real_clock_comes_back():
    real = time.monotonic, time.sleep
    with virtual_time() as elapsed:
        thread = threading.Thread(target=lambda: time.sleep(0.01))
        thread.start()
        thread.join()
        assert elapsed() == 0
        asyncio.run(asyncio.sleep(86400))
        assert elapsed() == 86400
        with pytest.raises(RuntimeError, match="already"), virtual_time():
            pass
    assert (time.monotonic, time.sleep) == real


def test_a_loop_with_a_clock_of_its_own_is_refused():
    async def enter():
        with virtual_time():
            pass

    with pytest.raises(RuntimeError, match="selector event loop"):
        uvloop.run(enter())


def test_each_block_keeps_its_own_elapsed_time():
    with virtual_time() as first:
        time.sleep(1)
    with virtual_time() as second, pytest.raises(ValueError, match="non-negative"):
        time.sleep(5)
        time.sleep(-1)
    assert (first(), second()) == (1, 5)


async def test_a_timer_keeps_the_time_that_it_had_left_across_the_edge_of_a_block():
    with virtual_time():
        await asyncio.sleep(1000)
        sleeper = asyncio.create_task(asyncio.sleep(0.01))
        await asyncio.sleep(0)
    async with asyncio.timeout(60):
        await sleeper
        with virtual_time() as elapsed:
            await asyncio.sleep(1)
    assert elapsed() == 1
