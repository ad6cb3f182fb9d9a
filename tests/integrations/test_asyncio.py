"""Executors, the frameworks' thread pools, and semaphores."""

import asyncio
import contextvars
import os
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing import get_context

import anyio.to_thread
import pytest
import uvloop
from asgiref.sync import sync_to_async
from fastapi import Depends, FastAPI
from starlette.responses import Response

from onbudget import DeadlineExceeded, Middleware, deadline, detached, instrument, remaining
from onbudget.deadlines.scope import request_deadline
from onbudget.deadlines.threads import InternalExecutor
from onbudget.serve.wsgi.bridge import Bridge
from tests.middleware.asgi import Caller

BUDGET = 0.1
TRANSACTION = {"POST /": {"transaction": True}}


@pytest.fixture(autouse=True)
def hooks():
    """As in a server, a middleware exists before the first job, so every job is counted."""
    Middleware(Response())


@pytest.fixture
def obeying():
    with instrument("asyncio", "anyio"):
        yield


def in_executor(executor, *job):
    return asyncio.get_running_loop().run_in_executor(executor, *job)


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.002)


@pytest.mark.parametrize("new_loop", [asyncio.SelectorEventLoop, uvloop.new_event_loop])
def test_an_executors_job_gets_the_deadline_and_no_other_variable(new_loop):
    other = contextvars.ContextVar("other", default=None)

    async def main():
        other.set("set")
        with ThreadPoolExecutor(1) as pool, InternalExecutor(1) as internal:
            with instrument("asyncio"), deadline(60):
                assert 0 < await in_executor(None, remaining) <= 60
                assert 0 < await in_executor(pool, remaining) <= 60
                assert await in_executor(pool, other.get) is None
                assert await in_executor(internal, remaining) is None
                assert pool.submit(remaining).result() is None
            with deadline(60):
                assert await in_executor(pool, remaining) is None

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(main())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_process_pool_gets_its_job_as_it_is(obeying):
    with ProcessPoolExecutor(1, get_context("fork")) as pool, deadline(60):
        assert await in_executor(pool, os.getppid) == os.getpid()
        assert await in_executor(pool, remaining) is None


class Pool:
    """A framework's pool, with one thread."""

    def __init__(self, kind):
        self.ran, self.release = [], threading.Event()
        if kind == "anyio":
            anyio.to_thread.current_default_thread_limiter().total_tokens = 1
            self.run, self.name = anyio.to_thread.run_sync, "anyio's thread pool"
            return
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1, "asyncio"))
        self.run, self.name = asyncio.to_thread, "asyncio's thread pool"
        if kind == "asgiref":
            self.run = lambda job, *args: sync_to_async(job, thread_sensitive=False)(*args)

    def note(self, what):
        return self.run(self.ran.append, what)

    async def fill(self):
        started = threading.Event()
        with detached():
            job = self.run(lambda: (started.set(), self.release.wait(20)))
            self._holder = asyncio.ensure_future(job)
        await until(started.is_set)

    async def drain(self):
        """What has run, once every job in the queue has had its turn."""
        self.release.set()
        await self._holder
        await asyncio.wait_for(self.run(int), 20)
        return self.ran


@pytest.fixture(params=["anyio", "asyncio", "asgiref"])
async def pool(request):
    yield (pool := Pool(request.param))
    pool.release.set()


def ask(work, method="GET", budget=BUDGET, **options):
    """A caller whose `errors` are those of `work`, and whose `log` is the request's."""

    async def app(scope, receive, send):
        caller.log = request_deadline().wait_log()
        try:
            await work()
        except BaseException as error:
            caller.errors.append(type(error))
            raise
        await Response()(scope, receive, send)

    caller = Caller(Middleware(app, budget=budget, **options), method)
    caller.errors, caller.log = [], None
    return caller


async def test_a_wait_for_a_thread_ends_and_its_job_never_starts(obeying, pool):
    await pool.fill()
    with pytest.raises(DeadlineExceeded, match=f"waiting for {pool.name}"), deadline(BUDGET):
        await pool.note("queued")
    assert await pool.drain() == []


async def test_a_disconnect_ends_the_wait(obeying, pool):
    await pool.fill()
    caller = ask(lambda: pool.note("queued"), budget=60)
    await until(lambda: caller.log and caller.log.watched)
    caller.leave()
    assert (await caller).errors == [DeadlineExceeded] and await pool.drain() == []


async def test_a_free_thread_is_neither_refused_nor_reported(obeying, pool):
    async def work():
        with deadline(0):
            for number in range(3):
                await pool.note(number)

    caller = await ask(work, budget=60)
    assert pool.ran == [0, 1, 2] and not caller.log.spent


@pytest.mark.parametrize("names", [["http.client"], ["asyncio", "anyio"]])
async def test_the_wait_is_reported_without_the_work_that_follows(pool, names):
    def job():
        seen.append((dict(caller.log.spent), dict(caller.log.watched)))
        raise KeyError

    async def work():
        with pytest.raises(KeyError):
            await pool.run(job)

    seen = []
    await pool.fill()
    with instrument(*names):
        caller = ask(work, budget=60)
        await until(lambda: caller.log and pool.name in caller.log.describe())
        await pool.drain()
        assert (await caller).status == 200
    assert seen == [(caller.log.spent, {})] and list(caller.log.spent) == [(pool.name, True)]


async def test_without_instrument_the_wait_goes_on(pool):
    await pool.fill()
    with deadline(0.02):
        job = asyncio.ensure_future(pool.note("queued"))
        await asyncio.sleep(0.04)
    pool.release.set()
    await job


async def test_a_cancelled_wait_is_forgotten(obeying, pool):
    async def work():
        with suppress(TimeoutError):
            await asyncio.wait_for(pool.note("queued"), 0.01)

    await pool.fill()
    caller = await ask(work, budget=60)
    await until(lambda: not caller.log.watched)
    assert await pool.drain() == []


async def test_clean_up_outlasts_the_deadline_and_the_grace(obeying, pool, monkeypatch):
    async def work():
        try:
            await pool.note("queued")
        finally:
            monkeypatch.setattr("onbudget.middleware.budget.state.GRACE", 0)
            cleaning_up.set()
            await pool.note("clean-up")

    await pool.fill()
    caller, cleaning_up = ask(work), asyncio.Event()
    await cleaning_up.wait()
    await asyncio.sleep(0.06)
    pool.release.set()
    await caller  # Once the job has run, the budget may cancel the handler.
    assert await pool.drain() == ["clean-up"]


@pytest.mark.parametrize(
    ("routes", "earlier", "ran"),
    [(TRANSACTION, False, []), (TRANSACTION, True, ["first", "job"]), ({}, False, ["job"])],
)
async def test_a_write_loses_only_the_first_job_of_a_transaction(
    obeying, pool, routes, earlier, ran
):
    async def work():
        if earlier:
            await pool.note("first")
        await pool.fill()
        with deadline(60):
            await pool.note("job")

    caller = ask(work, "POST", routes=routes, overrun=60, budget=2 * BUDGET)
    await until(lambda: caller.status and (ran or caller.errors))
    await asyncio.sleep(0.01)
    pool.release.set()
    assert (await caller).status == 504 and await pool.drain() == ran


async def test_fastapi_closes_a_dependency_whose_handler_got_no_thread(obeying, caplog):
    pool, app = Pool("anyio"), FastAPI()

    def session():
        try:
            yield
        finally:
            pool.ran.append("closed")

    async def fill(_=Depends(session)):  # noqa: B008
        await pool.fill()

    app.get("/", dependencies=[Depends(fill)])(lambda: pool.ran.append("handled"))
    assert (await Caller(Middleware(app, budget=5 * BUDGET))).status == 504
    assert await pool.drain() == ["closed"] and "for anyio's thread pool" in caplog.text


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_wsgi_request_leaves_the_queue_at_its_budget(method, caplog):
    ran, release = [], threading.Event()
    bridge = Bridge(lambda environ, start_response: ran.append(environ), 1)
    holder = bridge.threads.submit(release.wait, 20)
    caller = await Caller(Middleware(bridge, budget=BUDGET, routes=TRANSACTION), method)
    assert caller.status == 504 and not holder.done()
    release.set()
    bridge.threads.shutdown()
    assert not ran and "for the WSGI thread pool" in caplog.text


@pytest.mark.looptime
@pytest.mark.parametrize("kind", [asyncio.Semaphore, asyncio.BoundedSemaphore])
@pytest.mark.parametrize("held", [0.5, 1, 2])
async def test_a_semaphore_loses_no_permit_whenever_it_is_released(obeying, kind, held):
    semaphore, loop = kind(1), asyncio.get_running_loop()
    with deadline(0):
        await semaphore.acquire()
    loop.call_later(held, loop.call_soon, semaphore.release)
    entered = False
    with suppress(DeadlineExceeded), deadline(1):
        async with semaphore:
            entered = True
    assert loop.time() == pytest.approx(min(held, 1)) and (held == 1 or entered == (held < 1))
    await asyncio.wait_for(semaphore.acquire(), 5)
    assert semaphore.locked() and not asyncio.current_task().cancelling()


@pytest.mark.looptime
async def test_a_semaphores_wait_is_reported_without_the_work(obeying, caplog):
    async def work():
        async with semaphore:
            await asyncio.sleep(60)

    semaphore = asyncio.Semaphore(0)
    asyncio.get_running_loop().call_later(0.4, semaphore.release)
    await ask(work, budget=1)
    assert "It waited 400 ms for a semaphore." in caplog.text


async def test_a_transaction_that_got_no_thread_frees_its_key():
    def app(environ, start_response):
        start_response("201 Created", [])
        return []

    bridge, release = Bridge(app, 1), threading.Event()
    bridge.threads.submit(release.wait, 20)
    served = Middleware(bridge, budget=5 * BUDGET, routes=TRANSACTION)
    assert (await Caller(served, "POST", headers={"Idempotency-Key": "k" * 32})).status == 504
    release.set()
    assert (await Caller(served, "POST", headers={"Idempotency-Key": "k" * 32})).status == 201
    await served.aclose()


def test_it_works_on_either_side_of_sentry():
    program = """
import asyncio, sentry_sdk, onbudget
from concurrent.futures import ThreadPoolExecutor
sentry = lambda: sentry_sdk.init(auto_enabling_integrations=False)
ours = lambda: onbudget.instrument("asyncio")
for install in {}: install()
async def main():
    run, pool = asyncio.get_running_loop().run_in_executor, ThreadPoolExecutor(1)
    with onbudget.deadline(60):
        assert all(await asyncio.gather(*(run(pool, onbudget.remaining) for _ in range(9))))
asyncio.run(main())
"""
    orders = "sentry, ours", "ours, sentry"
    runs = [subprocess.Popen([sys.executable, "-c", program.format(order)]) for order in orders]
    assert [run.wait(60) for run in runs] == [0, 0]
