"""A request's log of waits includes its calls, and their waits for a connection."""

import asyncio
import re

from onbudget import Middleware, Pool
from onbudget.deadlines.scope import request_deadline
from tests.conftest import eventually
from tests.middleware.asgi import Caller
from tests.peer import hang, reply


async def test_the_log_of_a_504_names_the_call_that_still_runs(connect, peer, caplog):
    server, client = peer(hang), connect()

    async def app(scope, receive, send):
        await client("GET", server.url + "/?secret")

    assert (await Caller(Middleware(app, budget=0.3))).status == 504
    assert re.search(rf"It waited \S+ m?s in a call to 127.0.0.1:{server.port}\.", caplog.text)


async def test_the_wait_for_a_connection_is_counted_apart_from_the_call(connect, peer):
    server = peer(lambda handler: (eventually(lambda: len(seen) == 2), reply()(handler)))
    client, seen, logs = connect(Pool(max_per_host=1), total=30), [], []
    pool, call = (f"a {what} to 127.0.0.1:{server.port}" for what in ("connection", "call"))

    async def app(scope, receive, send):
        logs.append(log := request_deadline().wait_log())
        calling = asyncio.ensure_future(client("GET", server.url))
        await asyncio.to_thread(eventually, lambda: pool in log.describe())
        for _ in range(2):
            seen.append({wait.name: wait.elapsed() for wait in log.running.copy()})
            await asyncio.sleep(0.005)
        await calling

    holder = asyncio.ensure_future(client("GET", server.url))
    await asyncio.to_thread(eventually, lambda: server.seen)
    await asyncio.gather(Caller(Middleware(app, budget=30)), holder)
    assert seen[0][pool] < seen[1][pool] and seen[0][call] == seen[1][call]
    assert list(logs[0].spent) == [(pool, True), (call, False)] and not logs[0].running
