"""Load shedding with default settings, on a virtual clock. Every bottleneck is good for 200/s."""

import asyncio
import random
from collections import Counter

import pytest
from starlette.responses import Response

from onbudget import Middleware
from onbudget.lab.load import open_loop, poisson
from onbudget.middleware.shedding.partitions import MAX_PARTITIONS, Partitions
from tests.middleware.asgi import Caller

pytestmark = pytest.mark.looptime(noop_cycles=0)


@pytest.fixture
async def burn(monkeypatch):
    """Spend CPU: the clock moves on while the loop stands still."""
    loop, spent = asyncio.get_running_loop(), [0.0]
    idle_time = loop.time
    monkeypatch.setattr(loop, "time", lambda: idle_time() + spent[0])
    return lambda seconds: spent.__setitem__(0, spent[0] + seconds)


@pytest.fixture(params=["cpu", "cpu after a wait", "cpu in slices", "ten slots", "forty threads"])
def bottleneck(request, burn):
    slots, seconds = (40, 0.2) if request.param == "forty threads" else (10, 0.05)
    pool = asyncio.Semaphore(slots)

    async def work():
        if request.param == "cpu after a wait":
            await asyncio.sleep(0.01)
        if request.param == "cpu in slices":  # As when a handler calls a dependency.
            for step in range(10):
                burn(0.0005)
                await asyncio.sleep(0.02 if step == 5 else 0)
        elif request.param.startswith("cpu"):
            burn(0.005)
        else:
            async with pool:
                await asyncio.sleep(seconds)

    return work


def service(work, **options):
    async def app(scope, receive, send):
        if scope["path"] != "/other":
            await work()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    return Middleware(app, **options)


async def offer(app, *phases, method="GET", path="/work/{}", timeouts=(0.8,), seed=1):
    """Each phase is a rate and its seconds. A caller tries once for each figure of `timeouts`."""

    async def call(number):
        for seconds in timeouts:
            caller = Caller(app, method, path.format(number))
            if (await asyncio.wait([caller.task], timeout=seconds))[0]:
                return caller.status
            caller.leave()
            left.append(caller.task)
        return None

    draw, start, arrivals, left = random.Random(seed), 0, [], []
    for rate, seconds in phases:
        arrivals += [start + due for due in poisson(rate, seconds, draw)]
        start += seconds
    outcomes = await open_loop(call, arrivals)
    await asyncio.gather(*left)
    return outcomes


def in_time(outcomes, start, end):
    good = (o for o in outcomes if o.result == 200 and o.seconds <= 0.8)
    return sum(start <= o.due + o.seconds < end for o in good) / (end - start)


def shed(outcomes):
    return [o.due for o in outcomes if o.result == 503]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_three_times_capacity_keeps_goodput_and_spares_other_routes(bottleneck, method):
    app = service(bottleneck)
    outcomes, others, probes = await asyncio.gather(
        offer(app, (140, 1), (600, 6), (140, 2), method=method),
        offer(app, (20, 7), path="/other"),
        offer(app, (5, 7), path="/readyz"),
    )
    assert in_time(outcomes, 1, 7) >= 0.9 * 200
    assert min(shed(outcomes)) > 1 and max(shed(outcomes)) < 8
    assert shed(others) == shed(probes) == []


async def test_an_overload_from_the_very_first_request(bottleneck):
    assert in_time(await offer(service(bottleneck), (600, 6)), 3, 6) >= 0.85 * 200


async def test_neither_cache_hits_nor_unknown_or_neighbouring_paths_hide_a_queue():
    pool, draw = asyncio.Semaphore(10), random.Random(1)

    async def app(scope, receive, send):
        if scope["path"].endswith("report") and draw.random() > 0.2:
            async with pool:
                await asyncio.sleep(0.05)
        await Response(status_code=200 if "/v1/" in scope["path"] else 404)(scope, receive, send)

    guarded = Middleware(app)
    for junk in range(1, 50):
        await Caller(guarded, path="/" + "x" * (junk % 30) + "y" * (junk // 30))
    reports, profiles = await asyncio.gather(
        offer(guarded, (140, 1), (700, 3), path="/api/v1/users/{}/report"),
        offer(guarded, (100, 4), path="/api/v1/users/{}/profile"),
    )
    assert in_time([o for o in reports if o.seconds > 0.04], 2, 4) >= 0.9 * 200
    assert shed(profiles) == []


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_mild_overload_is_caught_too(bottleneck, method):
    outcomes = await offer(service(bottleneck), (140, 1), (240, 12), method=method)
    assert in_time(outcomes, 9, 13) >= 0.9 * 200


async def test_nothing_is_shed_at_seventy_percent_with_or_without_a_pause(bottleneck, burn):
    asyncio.get_running_loop().call_later(5, burn, 0.4)
    assert shed(await offer(service(bottleneck), (140, 10))) == []


async def test_callers_that_wait_for_each_answer_are_not_an_overload(bottleneck):
    app = service(bottleneck)

    async def in_turn():
        return [(await Caller(app)).status for _ in range(15)]

    assert await asyncio.gather(*(in_turn() for _ in range(50))) == [[200] * 15] * 50


async def test_slow_is_not_overloaded():
    app = service(lambda: asyncio.sleep(1))
    assert shed(await offer(app, (500, 3), timeouts=[5])) == []


async def test_a_ladders_many_disconnects_are_not_overload():
    draw = random.Random(1)

    def two_kinds():
        return asyncio.sleep((1 if draw.random() < 0.4 else 0.03) + 2 * (draw.random() < 0.1))

    assert shed(await offer(service(two_kinds), (200, 6), timeouts=[0.05, 1.1, 1.1])) == []


@pytest.mark.parametrize("timeouts", [[0.8], [0.05, 0.8]])
@pytest.mark.parametrize(
    "latency",
    [
        lambda now, draw: 0.02 if now < 1 else 0.6,
        lambda now, draw: 0.02 if now < 1 else draw.lognormvariate(-1, 0.4),
        lambda now, draw: min(0.02 + 0.2 * now, 0.7),
        lambda now, draw: min(0.02 + 0.2 * int(now * 2), 0.7),
    ],
)
async def test_a_dependency_that_only_gets_slower_sheds_nothing(latency, timeouts):
    loop, draw = asyncio.get_running_loop(), random.Random(1)
    app = service(lambda: asyncio.sleep(latency(loop.time(), draw)))
    assert shed(await offer(app, (200, 5), timeouts=timeouts)) == []


@pytest.mark.parametrize("after", [0, 0.5])
async def test_slow_and_scattered_answers_shed_nothing_whatever_chance_does(after):
    loop = asyncio.get_running_loop()
    for seed in range(15):
        draw, step = random.Random(seed), loop.time() + after

        def work(draw=draw, step=step):
            return asyncio.sleep(0.02 if loop.time() < step else draw.lognormvariate(-after, 0.4))

        assert shed(await offer(service(work), (200, 2.2), timeouts=[10], seed=seed)) == []


async def test_a_limit_that_makes_nothing_quicker_is_dropped():
    loop = asyncio.get_running_loop()
    app = service(lambda: asyncio.sleep(min(0.02 + max(loop.time() - 1, 0) * 1, 0.7)))
    assert max(shed(await offer(app, (200, 1), (600, 8)))) < 7


async def test_critical_routes_are_never_shed_and_sheddable_ones_go_first(bottleneck):
    routes = {"/pay": {"priority": "critical"}, "/other": {"priority": "sheddable"}}
    app = service(bottleneck, routes=routes)
    _, critical, sheddable = await asyncio.gather(
        offer(app, (500, 3)), offer(app, (50, 3), path="/pay"), offer(app, (20, 3), path="/other")
    )
    assert shed(critical) == []
    assert {o.result for o in sheddable if o.due > 1.5} == {503}


async def test_shedding_can_be_turned_off(bottleneck):
    assert shed(await offer(service(bottleneck, shedding=False), (600, 1))) == []


async def test_explicit_caps():
    routes = {"/narrow": {"max_concurrency": 1}}
    app = service(lambda: asyncio.sleep(1), max_concurrency=3, routes=routes)
    for _ in range(2):
        paths = ["/narrow", "/narrow", "/a", "/b", "/c"]
        calls = await asyncio.gather(*(Caller(app, path=path) for path in paths))
        assert Counter(call.status for call in calls) == {200: 3, 503: 2}
        assert (calls[1].status, calls[1].headers["retry-after"]) == (503, "1")


async def test_partitions_are_bounded_whatever_the_paths():
    partitions, draw = Partitions(), random.Random(1)
    paths = ("/".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=9)) for _ in range(20_000))
    found = {partitions.learn(path) for path in paths}
    assert 100 < len(found) <= MAX_PARTITIONS


async def test_ids_share_a_partition_and_names_with_digits_do_not():
    find = Partitions().learn
    assert find("GET/orders/1") is find("GET/orders/2")
    assert find("GET/s3/list") is not find("GET/ec2/list")


async def test_a_request_that_has_expired_on_arrival_does_not_stay_in_flight():
    app = service(lambda: asyncio.sleep(0))
    for timeout, status in (("0", 504), ("1000", 200), ("0", 504)):
        assert (await Caller(app, headers={"Request-Timeout-Ms": timeout})).status == status
    partitions = app._chain.__self__._partitions
    assert (partitions.unknown.in_flight, partitions.find("GET/").in_flight) == (0, 0)
