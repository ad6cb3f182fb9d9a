"""The breaker opens for a dependency that is down, and only then. On the virtual clock."""

import asyncio
import random
from collections import Counter
from contextlib import nullcontext

import httpx2
import pytest

import onbudget
from onbudget import AsyncClient, CircuitOpen, Middleware, Policy, deadline, retry
from tests.middleware.calls import call

pytestmark = pytest.mark.looptime


class Dependency:
    """`answer(request)` gives a status, after any wait of its own."""

    def __init__(self, answer, **policy):
        self.answer, self.seen = answer, Counter()
        transport = httpx2.MockTransport(self._handle)
        self.client = AsyncClient(
            base_url="http://stock", transport=transport, policy=Policy(**policy)
        )

    async def _handle(self, request):
        self.seen[request.url.path] += 1
        return httpx2.Response(await self.answer(request))

    async def ask(self, path="/", method="GET", within=None, **options):
        try:
            with deadline(within) if within else nullcontext():
                return (await self.client.request(method, path, **options)).status_code
        except (onbudget.Error, httpx2.TransportError) as error:
            return "open" if isinstance(error, CircuitOpen) else "failed"


def after(seconds, status=200):
    return lambda request: asyncio.sleep(seconds, status)


async def unreachable(request):
    raise httpx2.ConnectError("refused")


@pytest.mark.parametrize("status", [504, 500])
async def test_a_dependency_that_reports_our_own_short_deadline_is_not_down(status):
    async def answer(request):
        allowed = int(request.headers["Request-Timeout-Ms"]) / 1000
        return await (after(0.1) if allowed > 0.1 else after(allowed - 0.001, status))(request)

    stock = Dependency(answer)
    assert {await stock.ask(within=0.03) for _ in range(120)} == {status}
    assert await stock.ask() == 200


@pytest.mark.parametrize("hasty", [{"policy": Policy(total=0.02)}, {"timeout": 0.02}])
async def test_short_timeouts_of_some_calls_do_not_block_calls_with_long_ones(hasty):
    async def answer(request):
        if (limit := request.extensions["timeout"].get("read")) is not None:
            await asyncio.sleep(limit)
            raise httpx2.ReadTimeout("timed out")
        return await after(0.1)(request)

    stock = Dependency(answer, attempts=1)
    assert "open" in [await stock.ask(**hasty) for _ in range(60)]
    assert await stock.ask() == 200


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("broken", [after(0, 500), after(60)])
@pytest.mark.parametrize("paths", [["/bad"], [f"/bad/{a}{b}" for a in "ghijk" for b in "lmnop"]])
async def test_a_busy_broken_route_does_not_starve_a_quiet_good_one(seed, broken, paths):
    stock = Dependency(lambda r: (after(0.01) if r.url.path == "/good" else broken)(r), total=0.5)
    draw, good, bad = random.Random(seed), [], []
    for _ in range(700):
        path = "/good" if draw.random() < 0.01 else draw.choice(paths)
        (good if path == "/good" else bad).append(asyncio.create_task(stock.ask(path)))
        await asyncio.sleep(0.05)
    assert set(await asyncio.gather(*good)) == {200}
    assert "open" in await asyncio.gather(*bad)


async def test_one_bad_record_does_not_block_the_others_but_several_do():
    stock = Dependency(lambda request: after(0, 200 if "7" in request.url.path else 500)(request))
    assert [await stock.ask("/items/13") for _ in range(51)][-1] == "open"
    assert await stock.ask("/items/7") == 200
    assert [await stock.ask(f"/items/{13 + n % 2}") for n in range(51)][-1] == "open"
    assert await stock.ask("/items/15") == "open"


async def test_reads_go_on_while_writes_to_the_same_path_all_fail():
    stock = Dependency(lambda request: after(0, 200 if request.method == "GET" else 500)(request))
    assert [await stock.ask(method="POST") for _ in range(51)][-1] == "open"
    assert await stock.ask() == 200


async def test_a_quiet_route_is_found_to_have_recovered_beside_a_busy_broken_one():
    stock = Dependency(after(0, 500), attempts=1)
    for _ in range(30):
        await stock.ask("/busy"), await stock.ask("/quiet")
    assert await stock.ask("/quiet") == "open"
    stock.answer = lambda request: after(0, 200 if request.url.path == "/quiet" else 500)(request)
    for _ in range(250):
        await stock.ask("/busy")
        await asyncio.sleep(0.01)
    assert await stock.ask("/quiet") == 200


@pytest.mark.parametrize(
    ("down", "most"), [(unreachable, 60), (after(0, 503), 270), (after(60), 270)]
)
async def test_an_outage_is_seen_however_many_paths_there_are(down, most):
    stock, draw = Dependency(down, attempts=1, total=0.01), random.Random(0)
    for _ in range(600):
        await stock.ask("/" + "".join(draw.choices("ghijklmnop", k=6)))
    assert stock.seen.total() < most


@pytest.mark.parametrize("alive", [404, 429])
async def test_any_answer_closes_it(alive):
    stock = Dependency(after(0, 500), attempts=1)
    assert [await stock.ask() for _ in range(51)][-1] == "open"
    stock.answer = after(0, alive)
    await asyncio.sleep(1)
    assert [await stock.ask() for _ in range(3)] == [alive] * 3


async def test_an_error_of_the_functions_own_closes_it():
    errors = [ConnectionError] * 50 + [KeyError] * 3

    @retry(Policy(attempts=1))
    async def function():
        raise errors.pop(0)

    outcomes = [(await asyncio.gather(function(), return_exceptions=True))[0] for _ in range(51)]
    assert isinstance(outcomes[-1], CircuitOpen)
    await asyncio.sleep(1)
    for _ in range(3):
        with pytest.raises(KeyError):
            await function()


@pytest.mark.parametrize(
    ("budget", "method", "asked", "spent_first", "opens"),
    [
        (0.8, "GET", None, 0, True),
        (0.8, "POST", None, 0, True),
        (10, "GET", "4990", 0, True),  # As from a service before us that has the same defaults.
        (0.8, "GET", "100", 0, False),
        (0.8, "GET", None, 0.75, False),
    ],
)
async def test_calls_that_hang_until_the_requests_budget_ends(
    budget, method, asked, spent_first, opens
):
    async def app(scope, receive, send):
        await asyncio.sleep(spent_first)
        await stock.client.get("/")

    stock, guarded = Dependency(after(60)), Middleware(app, budget=budget, shedding=False)
    headers = {"request-timeout-ms": asked} if asked else {}
    statuses = [(await call(guarded, f"{method} /", headers=headers)).status for _ in range(51)]
    assert statuses == [504] * 50 + [503 if opens else 504]
