import asyncio
import time
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from onbudget import ConfigError, Middleware
from onbudget.middleware.ratelimit.shared_buckets import Bucket, shared_buckets, table_file
from tests.middleware.calls import Handler, call


async def statuses(app, times, *arguments, **options):
    return [(await call(app, *arguments, **options)).status for _ in range(times)]


@pytest.mark.looptime
async def test_three_times_the_limit_admits_rate_by_time_plus_burst(guard):
    app = guard(handler := Handler(), rate=200)
    await call(app)
    await asyncio.sleep(1)
    handler.runs = 0
    for _ in range(1000):
        await statuses(app, 3)
        await asyncio.sleep(0.005)
    assert handler.runs == pytest.approx(200 * 5 + 400, abs=1)


@pytest.mark.looptime
async def test_a_refusal_says_when_to_come_back(guard):
    app = guard(Handler(), rate=0.4, burst=2)
    assert await statuses(app, 2) == [201, 201]
    refusal = await call(app)
    assert refusal.problem == (429, "rate_limited")
    assert refusal.headers["retry-after"] == "3"
    await asyncio.sleep(int(refusal.headers["retry-after-ms"]) / 1000 - 0.01)
    assert await statuses(app, 1) == [429]
    await asyncio.sleep(0.01)
    assert await statuses(app, 2) == [201, 429]


async def test_a_request_passes_the_servers_limit_and_its_routes(guard):
    app = guard(Handler(), rate=0.001, burst=3, routes={"POST /r/{id}": {"rate": 0.001}})
    assert [(await call(app, f"POST /r/{n}")).status for n in range(4)] == [201, 429, 429, 429]
    assert await statuses(app, 3) == [201, 201, 429]


async def test_a_route_can_limit_each_caller(guard):
    app = guard(Handler(), routes={"POST /login": {"caller_rate": 0.001}})
    assert await statuses(app, 2, "POST /login") == [201, 429]
    assert await statuses(app, 2, "POST /login", client=("192.0.2.2", 1)) == [201, 429]
    assert await statuses(app, 2) == [201, 201]


async def test_probes_spend_no_tokens(guard):
    app = guard(Handler(), rate=0.001)
    assert await statuses(app, 3, "GET /readyz") == [200] * 3
    assert await statuses(app, 2) == [201, 429]
    assert await statuses(app, 1, "GET /livez") == [200]


def via(peer, *forwarded, port=5000, local="192.0.2.200"):
    headers = [("x-forwarded-for", value) for value in forwarded]
    return {"client": peer and (peer, port), "headers": headers, "server": (local, 80)}


def after_uvicorn(forwarded):
    return via(forwarded, forwarded, port=0, local="127.0.0.1")


@pytest.mark.parametrize(
    ("proxies", "one", "other", "same"),
    [
        ([], via("192.0.2.1"), via("192.0.2.2"), False),
        ([], via("192.0.2.1", port=1), via("::ffff:192.0.2.1", port=2), True),
        ([], via("2001:db8::1"), via("2001:db8::2"), True),
        ([], via("2001:db8::1"), via("2001:db8:0:1::1"), False),
        ([], via(None), via(None, "192.0.2.2"), True),
        ([], via("10.0.0.1", "192.0.2.1"), via("10.0.0.1", "192.0.2.2"), True),
        ([], after_uvicorn("192.0.2.1"), after_uvicorn("192.0.2.2"), True),
        (["10.0.0.0/8"], after_uvicorn("192.0.2.1"), after_uvicorn("192.0.2.2"), True),
        (["127.0.0.1"], after_uvicorn("192.0.2.1"), after_uvicorn("192.0.2.2"), False),
        (["10.0.0.0/8"], via("10.0.0.1", "192.0.2.1"), via("10.0.0.1", "192.0.2.2"), False),
        (["10.0.0.0/8"], via("192.0.2.9", "192.0.2.1"), via("192.0.2.9", "192.0.2.2"), True),
        (["10.0.0.0/8"], via("10.0.0.1", "a, 192.0.2.1"), via("10.0.0.2", "b", "192.0.2.1"), True),
        (["10.0.0.0/8"], via("10.0.0.1", "192.0.2.1:7, 10.1.1.1"), via("192.0.2.1"), True),
        (["10.0.0.0/8"], via("10.0.0.1", "[2001:db8::1]:7"), via("2001:db8::1"), True),
        (["10.0.0.0/8"], via("10.0.0.1", "192.0.2.1, ?"), via("10.0.0.1", "192.0.2.2, ?"), True),
        (["*"], via(None, "192.0.2.1"), via(None, "192.0.2.2"), False),
        (["*"], via("10.0.0.1", "a, 192.0.2.1"), via("10.0.0.1", "b, 192.0.2.1"), True),
    ],
)
async def test_who_counts_as_one_caller(guard, proxies, one, other, same):
    app = guard(Handler(), caller_rate=0.001, trusted_proxies=proxies)
    assert (await call(app, **one)).status == 201
    assert (await call(app, **other)).status == (429 if same else 201)


@pytest.mark.parametrize(
    "naming",
    [{"caller_header": "X-Who"}, {"caller": lambda scope: dict(scope["headers"]).get(b"x-who")}],
)
async def test_an_app_can_name_its_callers(guard, naming):
    app = guard(Handler(), caller_rate=0.001, **naming)
    for headers in ({"x-who": "ann"}, {"x-who": "192.0.2.1"}, {}):
        assert await statuses(app, 2, headers=headers) == [201, 429]
    assert await statuses(app, 1, headers={"x-who": "ann"}, client=("192.0.2.7", 1)) == [429]


def test_many_callers_take_no_memory_and_reset_no_limit(tmp_path):
    table = shared_buckets(tmp_path, time.monotonic)
    everyone, each = Bucket.of("all", 0.01, 1), Bucket.of("each", 0.001, 10)
    heavy = each.for_caller("heavy")
    while not table.take([heavy]):
        table.take([everyone])
    size = table_file(tmp_path).stat().st_size
    assert not any(table.take([each.for_caller(str(n))]) for n in range(80_000))
    tracemalloc.start()
    assert not any(table.take([each.for_caller(str(-n))]) for n in range(1, 5000))
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 20_000
    assert table_file(tmp_path).stat().st_size == size
    assert table.take([everyone])
    assert table.take([heavy])
    table.close()
    assert not table_file(tmp_path).exists()


@given(st.floats(0.01, 1000), st.integers(1, 20), st.lists(st.floats(0, 2), max_size=60))
def test_a_bucket_agrees_with_counting_tokens(rate, burst, gaps):
    bucket, debt, tokens = Bucket.of("all", rate, burst), 0.0, float(burst)
    for gap in gaps:
        debt, tokens = max(debt - gap / rate, 0), min(tokens + gap, burst)
        assert bucket.wait(debt) == pytest.approx(max(1 - tokens, 0) / rate, abs=2e-6)
        if not bucket.wait(debt):
            debt, tokens = debt + bucket.cost, tokens - 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trusted_proxies": ["lb.internal"]}, "trusted_proxies has 'lb.internal'"),
        ({"caller_header": "X Who"}, "caller_header"),
        ({"caller": "X-Who"}, "caller_header="),
        ({"store": "memory"}, 'store must be "embedded"'),
        ({"store": "redis://:hunter2@127.0.0.1"}, "needs a name"),
        ({"store": "redis://:hunter2@127.0.0.1:port", "name": "a"}, "not a valid Redis URL"),
        ({"store": "redis://:hunter2@127.0.0.1/orders", "name": "a"}, "not a valid Redis URL"),
        ({"store": "redis://:hunter2@127.0.0.1?colour=red", "name": "a"}, "not a valid Redis URL"),
        ({"name": ""}, "name"),
        ({"idempotency": False, "routes": {"/a": {"require_key": True}}}, "need idempotency"),
    ],
)
def test_bad_settings_stop_the_start(options, message):
    with pytest.raises(ConfigError, match=message) as caught:
        Middleware(Handler(), **options)
    assert "hunter2" not in str(caught.value)


async def test_repeated_lifespans_keep_the_limits_and_the_outcomes(guard, tmp_path):
    handler = Handler()

    async def with_lifespan(scope, receive, send):
        if scope["type"] == "http":
            return await handler(scope, receive, send)
        return await send({"type": "lifespan.shutdown.complete"})

    app = guard(with_lifespan, rate=0.001, burst=4, name="a", store_dir=str(tmp_path))
    answers, opened = [], []
    for key in "aabbcc":
        answers.append(await call(app, key=key))
        opened.append(app._stores.buckets.store)
        await call(app, type="lifespan")
        # A server ends after its only lifespan, and must leave no table behind.
        assert table_file(tmp_path / "a").exists() == (len(answers) > 1)
    assert [answer.status for answer in answers] == [201] * 4 + [429] * 2
    assert (handler.runs, len(set(opened))) == (2, 2)


@pytest.mark.looptime
async def test_a_high_rate_is_exact_though_tokens_are_taken_in_batches():
    app = Middleware(Handler(), rate=10_000, burst=1005)
    statuses = [(await call(app, "GET")).status for _ in range(1100)]
    assert statuses.count(429) == 95
