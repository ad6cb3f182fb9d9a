"""A handler is not cancelled while one of its jobs runs in a thread."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from anyio._backends._asyncio import AsyncIOBackend
from anyio.to_thread import run_sync
from asgiref.sync import sync_to_async

from onbudget import Middleware, detached
from onbudget.deadlines.threads import InternalExecutor
from onbudget.testing import virtual_time
from tests.middleware.asgi import Caller


async def stop(start, method="GET"):
    """Stop a handler that awaits `start(job)`, and return the order in which things happened."""
    events, release = [], threading.Event()

    def job(*_):
        release.wait(20)

    async def app(scope, receive, send):
        try:
            await start(job)
            events.append("result")
            await asyncio.sleep(20)
        except asyncio.CancelledError:
            events.append("cancelled")
            raise

    call = Caller(Middleware(app, budget=0.05, overrun=0), method)
    while call.status is None:
        await asyncio.sleep(0.005)
    for _ in range(5):
        await asyncio.sleep(0.01)
    events.append("released")
    release.set()
    assert (await call).status == 504
    return events


def in_executor(executor, job):
    return asyncio.get_running_loop().run_in_executor(executor, job)


@pytest.mark.parametrize(
    "start",
    [
        asyncio.to_thread,
        run_sync,
        lambda job: sync_to_async(job)(),
        lambda job: asyncio.wrap_future(ThreadPoolExecutor(1).submit(job)),
        lambda job: asyncio.gather(asyncio.to_thread(job), run_sync(job)),
    ],
)
async def test_the_cancellation_waits_for_the_jobs_result(start):
    assert await stop(start) == ["released", "result", "cancelled"]


async def test_a_job_that_nobody_awaits_counts_unless_it_is_detached():
    async def forgotten(job):
        in_executor(None, job)

    async def in_detached(job):
        with detached():
            in_executor(None, job)

    assert await stop(forgotten) == ["result", "released", "cancelled"]
    assert await stop(in_detached) == ["result", "cancelled", "released"]


async def test_our_own_jobs_and_dns_look_ups_do_not_count(monkeypatch):
    def look_up(job):
        monkeypatch.setattr(socket, "getaddrinfo", job)
        return asyncio.get_running_loop().getaddrinfo("localhost", 80)

    for start in (look_up, lambda job: in_executor(InternalExecutor(1), job)):
        assert await stop(start) == ["cancelled", "released"]


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_wait_for_one_of_anyios_threads_is_cancelled(method):
    async with (limiter := anyio.CapacityLimiter(1)):
        events = await stop(lambda job: run_sync(job, limiter=limiter), method)
    assert events == ["cancelled", "released"]


@pytest.mark.parametrize(
    ("method", "events"),
    [("GET", ["cancelled", "released"]), ("POST", ["released", "result", "cancelled"])],
)
async def test_only_a_read_is_cancelled_in_an_executors_queue(method, events):
    async def queued(job):
        with detached():
            executor.submit(job)
        await in_executor(executor, int)

    with ThreadPoolExecutor(1) as executor:
        assert await stop(queued, method) == events


def test_the_hooks_work_on_either_side_of_sentrys():
    program = """
import asyncio, sentry_sdk, onbudget
from tests.deadlines.test_threads import stop
sentry = lambda: sentry_sdk.init(auto_enabling_integrations=False)
for install in {}: install()
assert asyncio.run(stop(asyncio.to_thread)) == ["released", "result", "cancelled"]
"""
    ours = "lambda: onbudget.Middleware(lambda scope, receive, send: None)"
    orders = (f"[sentry, {ours}]", f"[{ours}, sentry]")
    runs = [subprocess.Popen([sys.executable, "-c", program.format(order)]) for order in orders]
    assert [run.wait(60) for run in runs] == [0, 0]


def test_a_change_in_anyio_or_asyncio_is_a_clear_error(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(asyncio.BaseEventLoop, "_run_once")
        with pytest.raises(ImportError, match=r"Python 3.*_run_once"), virtual_time():
            pass
    monkeypatch.delattr(AsyncIOBackend, "run_sync_in_worker_thread")
    monkeypatch.delattr(anyio.abc.AsyncBackend, "run_sync_in_worker_thread")
    with pytest.raises(ImportError, match=r"anyio .*run_sync_in_worker_thread"):
        Middleware(lambda scope, receive, send: None)
