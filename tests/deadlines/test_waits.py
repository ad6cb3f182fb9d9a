"""The rules for instrumented waits, with a stand-in for a library, on a virtual clock."""

import asyncio
import contextvars
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor

import pytest
from starlette.responses import Response

from onbudget import (
    ConfigError,
    DeadlineExceeded,
    Middleware,
    Policy,
    deadline,
    queued,
    remaining,
    retry,
)
from onbudget.deadlines.aborting import AsyncWait, SyncWait
from onbudget.deadlines.scope import CALL, QUEUE, STATEMENT, note_commit, request_deadline
from onbudget.deadlines.waits import Wait, WaitGroup, deadline_error
from onbudget.deadlines.watchdog import Watchdog
from tests.conftest import eventually
from tests.middleware.asgi import Caller

virtual = pytest.mark.looptime
HANG = 1000
TRANSACTION = {"POST /": {"transaction": True}}


class Commit(AsyncWait):
    def is_exempt(self):
        return True


async def wait(seconds=HANG, kind=CALL, key=None, name="a query", using=AsyncWait):
    with using(name, kind, key):
        await asyncio.sleep(seconds)


def now():
    return round(asyncio.get_running_loop().time(), 3)


async def handle(work, method="GET", leave_at=None, **options):
    """When `work` ended under a budget of 1 s and an overrun of 2 s, and with which error."""
    ended = []

    async def app(scope, receive, send):
        try:
            await work()
            ended.append((now(), None))
        except BaseException as error:
            ended.append((now(), type(error)))
            raise
        await Response()(scope, receive, send)

    caller = Caller(Middleware(app, budget=1, overrun=2, **options), method)
    if leave_at:
        await asyncio.sleep(leave_at)
        caller.leave()
    await caller
    return ended[0]


@virtual
@pytest.mark.parametrize(
    ("method", "routes", "kind", "expected"),
    [
        *(("GET", {}, kind, (1, DeadlineExceeded)) for kind in (CALL, QUEUE, STATEMENT)),
        ("POST", {}, STATEMENT, (3, DeadlineExceeded)),
        ("POST", {}, QUEUE, (3, asyncio.CancelledError)),
        ("POST", {}, CALL, (3, asyncio.CancelledError)),
        ("POST", TRANSACTION, STATEMENT, (1, DeadlineExceeded)),
        ("POST", TRANSACTION, QUEUE, (1, DeadlineExceeded)),
        ("POST", TRANSACTION, CALL, (3, asyncio.CancelledError)),
    ],
)
async def test_when_each_kind_of_wait_ends(method, routes, kind, expected):
    assert await handle(lambda: wait(kind=kind), method, routes=routes) == expected


@virtual
async def test_a_disconnect_ends_the_wait_of_a_read(caplog):
    assert await handle(wait, leave_at=0.3) == (0.3, DeadlineExceeded)
    assert "504" not in caplog.text


@virtual
async def test_after_a_commit_a_transaction_route_is_no_longer_cut_at_its_budget():
    async def commit_and_read_back():
        note_commit()
        await wait(1.5, STATEMENT)

    assert await handle(commit_and_read_back, "POST", routes=TRANSACTION) == (1.5, None)


@virtual
async def test_a_block_in_a_write_ends_its_wait_at_its_own_deadline():
    async def work():
        with deadline(1.5):
            await wait()

    assert await handle(work, "POST") == (1.5, DeadlineExceeded)


@virtual
async def test_retry_cuts_no_call_in_a_write():
    @retry(Policy(timeouts=[0.1, 0.1]))
    def limits():
        return [Wait("a query", kind).timeout() is None for kind in (CALL, STATEMENT)]

    async def work():
        assert limits() == [True, False]

    assert limits() == [False, False]
    assert await handle(work, "POST") == (0, None)


@virtual
async def test_a_ladder_rescues_an_instrumented_wait():
    waits = [HANG, 0.1]

    @retry(Policy(timeouts=[1, 1], backoff=0))
    async def query():
        await wait(waits.pop(0))

    await query()
    assert now() == 1.1


@virtual
@pytest.mark.parametrize("first", [wait, lambda: asyncio.sleep(HANG)])
async def test_clean_up_runs_in_the_grace_and_no_longer(first):
    done = []

    async def work():
        try:
            await first()
        finally:
            await wait(0.4, key="unlock")
            done.append(now())
            await wait(key="endless")

    assert await handle(work) == (2, DeadlineExceeded)
    assert done == [1.4]


@virtual
@pytest.mark.parametrize(("seconds", "expected"), [(0.4, (1.3, None)), (9, (2, DeadlineExceeded))])
async def test_clean_up_that_began_in_time_gets_the_grace_too(seconds, expected):
    class Release(AsyncWait):
        is_clean_up = True

    async def work():
        await asyncio.sleep(0.9)
        await wait(seconds, using=Release)

    assert await handle(work) == expected


@virtual
async def test_a_retry_of_what_was_cut_gets_no_grace():
    with deadline(1):
        for _ in range(3):
            with pytest.raises(DeadlineExceeded):
                await wait(key="select")
    assert now() == 1


@virtual
async def test_an_async_block_lets_the_wait_and_its_clean_up_end_by_themselves():
    with pytest.raises(DeadlineExceeded, match="The 1 s budget ran out during a query"):
        async with deadline(1):
            try:
                await wait()
            finally:
                await wait(0.4, key="unlock")
    assert now() == 1.4 and not asyncio.current_task().cancelling()


@virtual
async def test_a_commit_is_neither_cut_nor_cancelled():
    assert await handle(lambda: wait(30, STATEMENT, using=Commit), "POST") == (30, None)
    with deadline(0):
        await wait(1, STATEMENT, using=Commit)


@virtual
async def test_jobs_outlive_a_response_and_a_block_that_ended_in_time():
    jobs = []

    async def start_job():
        jobs.append(asyncio.create_task(wait(5)))
        await asyncio.sleep(0.1)

    await handle(start_job)
    with deadline(1):
        await start_job()
    assert await asyncio.gather(*jobs) == [None, None]


@virtual
async def test_somebody_elses_cancellation_is_not_turned_into_an_error():
    with deadline(1):
        task = asyncio.create_task(wait())
        await asyncio.sleep(0.5)
        task.cancel()
        await asyncio.wait([task])
    assert task.cancelled()


@virtual
async def test_the_log_of_a_504_says_where_the_time_went(caplog):
    async def work():
        with queued("the pool"):
            await asyncio.sleep(0.61)
        await wait(key="secret")

    await handle(work)
    assert "It waited 610 ms for the pool, then 390 ms in a query." in caplog.text
    assert "secret" not in caplog.text
    with pytest.raises(ConfigError, match="needs a name"):
        queued(None)


@virtual
async def test_a_wait_is_counted_once_while_it_runs_and_after_it_ends():
    async def work():
        log = request_deadline().wait_log()
        with deadline(0.9), WaitGroup("a call", None):
            with Wait("a query"):
                await asyncio.sleep(0.2)
                seen.append(log.describe())
            await asyncio.sleep(0.2)
            seen.append(log.describe())

    seen = []
    await handle(work)
    assert seen == ["It waited 200 ms in a query."] * 2


def test_the_watchdog_ends_a_wait_in_a_thread_and_repeats_if_asked():
    class Blocking(SyncWait):
        error = deadline_error(KeyError)

        def abort(self, since_cut):
            calls.append(since_cut)
            return ended.set() if len(calls) == 3 else 0.001

    calls, ended = [], threading.Event()
    with pytest.raises(KeyError) as caught, deadline(0.02), Blocking("a lock"):
        assert ended.wait(20)
        raise OSError
    assert isinstance(caught.value, DeadlineExceeded) and calls[0] == 0 < calls[1] < calls[2]


def test_a_library_gets_the_shorter_timeout_and_never_zero():
    assert (Wait("a call").timeout(), Wait("a call").timeout(7)) == (None, 7)
    with deadline(5):
        assert Wait("a call").timeout(2) == 2 < Wait("a call").timeout(7) <= 5
        with pytest.raises(DeadlineExceeded, match="No time was left for a retry of a call"):
            Wait("a call").check_pause(6)
    with deadline(0):
        assert Wait("a call").timeout() > 0


class Sleep(SyncWait):
    def run(self, entered=lambda: None):
        self.woken = threading.Event()
        with self:
            entered()
            if self.woken.wait(20):
                raise OSError

    def abort(self, since_cut):
        self.woken.set()


async def on_another_loop(entered):
    with AsyncWait("a query"):
        entered()
        await asyncio.sleep(20)


@pytest.mark.parametrize("budget", [60, "none"])
@pytest.mark.parametrize(
    "work",
    [
        lambda entered: Sleep("a query").run(entered),
        lambda entered: asyncio.run(on_another_loop(entered), debug=True),
    ],
)
async def test_a_disconnect_reaches_a_wait_in_a_thread_even_with_no_budget(work, budget):
    entered, errors = threading.Event(), []

    async def app(scope, receive, send):
        errors.extend(
            await asyncio.gather(asyncio.to_thread(work, entered.set), return_exceptions=True)
        )

    caller = Caller(Middleware(app, budget=budget))
    await asyncio.to_thread(entered.wait, 20)
    caller.leave()
    await caller
    assert [type(error) for error in errors] == [DeadlineExceeded]


@virtual
@pytest.mark.parametrize(("leave_at", "ends_at"), [(None, 4), (2, 2)])
async def test_a_wait_is_not_cut_while_the_budget_is_paused_for_a_body(leave_at, ends_at):
    async def app(scope, receive, send):
        waiting = asyncio.create_task(wait())
        waiting.add_done_callback(lambda _: ended.append((now(), type(waiting.exception()))))
        reading = asyncio.create_task(receive())
        if leave_at:
            await asyncio.sleep(leave_at)
        await asyncio.wait([reading, waiting])

    async def receive():
        await asyncio.sleep(leave_at or 3)
        return {"type": "http.disconnect" if leave_at else "http.request"}

    async def server(scope, _, send):
        await Middleware(app, budget=1)(scope, receive, send)

    ended = []
    await Caller(server, headers={"content-length": "1"})
    assert ended == [(ends_at, DeadlineExceeded)]


@virtual
async def test_clean_up_that_begins_just_before_the_deadline_gets_the_grace():
    with deadline(1):
        await asyncio.sleep(0.9985)
        with pytest.raises(DeadlineExceeded):
            Wait("a call").check_pause(1)
        await wait(0.4, key="unlock")


@virtual
async def test_tasks_may_share_one_queued(caplog):
    shared = queued("the lock")

    async def after(delay, seconds):
        await asyncio.sleep(delay)
        with shared:
            await asyncio.sleep(seconds)

    async def work(*waits):
        await asyncio.gather(*(after(*each) for each in waits))
        await asyncio.sleep(HANG)

    await asyncio.gather(handle(lambda: work((0, 0.3), (0.1, 0.4))), after(0.2, 0.6))
    assert "It waited 700 ms for the lock." in caplog.text


@virtual
async def test_a_wait_that_ends_in_another_context_begins_its_own_requests_clean_up():
    class Timeout(Wait):
        timeouts = (KeyError,)

    async def work():
        note_commit()
        waiting = Timeout("a query", STATEMENT).__enter__()
        await asyncio.sleep(2.999)
        with pytest.raises(DeadlineExceeded):
            contextvars.Context().run(waiting.__exit__, KeyError, KeyError(), None)
        assert waiting.scope.wait_abandoned and not waiting.scope.waits.watched

    assert await handle(work, "POST") == (2.999, None)


def test_the_watchdog_forgets_a_wait_that_ends_while_others_are_called():
    class Ending:
        def on_due(self, now):
            calls.append(self)
            for each in waits:
                watchdog.remove(each)
            return 0.0

    watchdog, calls, waits = Watchdog(), [], [Ending(), Ending()]
    with watchdog._lock:
        for each in waits:
            watchdog.add(each, 0)
    eventually(lambda: calls)
    with watchdog._lock:
        assert calls == waits[:1] and not watchdog._due


def cut_in_a_child():
    inherited = remaining()
    with pytest.raises(DeadlineExceeded), deadline(0.01):
        Sleep("a lock").run()
    return inherited


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_no_deadline_and_its_own_watchdog():
    fork = multiprocessing.get_context("fork")
    with deadline(60), Sleep("a lock"), ProcessPoolExecutor(1, fork) as pool:
        assert pool.submit(cut_in_a_child).result(30) is None


async def step(operation, seconds, name="a query"):
    part = AsyncWait(name)
    part.group = operation
    with part:
        await asyncio.sleep(seconds)


@virtual
async def test_only_an_operation_that_begins_after_a_cut_gets_the_grace():
    with deadline(1):
        await step(running := WaitGroup("a query", "running"), 0.1)
        with pytest.raises(DeadlineExceeded):
            await step(WaitGroup("a query", "queued"), HANG, "the pool")
        for refused in running, WaitGroup("a query", "queued"):
            with pytest.raises(DeadlineExceeded):
                await step(refused, 0.1)
        await step(clean_up := WaitGroup("a query", "clean-up"), 0.1)
        await step(clean_up, 0.1)


@virtual
async def test_an_operation_delays_a_cancellation_between_its_waits_but_not_for_long():
    async def work(gap):
        operation = WaitGroup("a query", None)
        with operation:
            await asyncio.sleep(gap)
            await step(operation, HANG)

    assert await handle(lambda: work(1.05)) == (1.05, DeadlineExceeded)
    began = now()
    ended, error = await handle(lambda: work(HANG))
    assert error is asyncio.CancelledError and ended - began < 1.2
