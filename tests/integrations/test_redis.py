import asyncio
import socket
import time
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest
import redis
import redis.asyncio
from redis.backoff import ConstantBackoff, NoBackoff
from starlette.responses import Response, StreamingResponse

from onbudget import DeadlineExceeded, Middleware, deadline, instrument
from onbudget.middleware.storage.redis_connection import RedisConnection
from tests.conftest import eventually
from tests.integrations.case import SLOW
from tests.integrations.either import caller
from tests.integrations.proxy import Proxy
from tests.integrations.test_conformance import app_that
from tests.middleware.asgi import Caller
from tests.middleware.redis_server import cluster

SOON = 0.1


@pytest.fixture(params=[redis, redis.asyncio], ids=["sync", "async"])
async def it(request, redis_server):
    """The client exists before `instrument()`, and retries without end."""
    package, pools = request.param, []

    def connect(port=redis_server.port, backoff=NoBackoff(), **options):  # noqa: B008
        options = {"retry": package.retry.Retry(backoff, -1), "socket_timeout": SLOW} | options
        errors = [redis.ConnectionError, redis.TimeoutError]
        client = package.Redis(host="127.0.0.1", port=port, retry_on_error=errors, **options)
        pools.append(client.connection_pool)
        return client

    redis_server.client.flushall()
    call, client = caller(package is redis.asyncio), connect()
    await call(client.ping)
    with instrument("redis"):
        yield SimpleNamespace(
            call=call, client=client, connect=connect, package=package, direct=redis_server.client
        )
    for pool in pools:
        await call(pool.disconnect)


async def cut(work, match=None):
    began = time.monotonic()
    with pytest.raises(DeadlineExceeded, match=match) as caught, deadline(SOON):
        await work
    assert isinstance(caught.value, redis.TimeoutError) and time.monotonic() - began < SLOW / 2


async def test_a_cut_command_is_not_sent_again_and_its_reply_reaches_nobody(it, redis_server):
    with redis_server.paused(), deadline(3 * SOON):
        with pytest.raises(DeadlineExceeded, match="during a Redis command"):
            await it.call(it.client.incr, "n")
        with pytest.raises(DeadlineExceeded, match="No time was left"):
            await it.call(it.client.incr, "n")
    assert await it.call(it.client.echo, "mine") == b"mine"
    assert it.direct.get("n") == b"1"


async def test_a_pipeline_is_cut_and_forgets_its_commands(it):
    pipeline = it.client.pipeline(transaction=False).echo("a").blpop("nothing", SLOW).echo("b")
    await cut(it.call(pipeline.execute))
    assert await it.call(pipeline.echo("c").execute) == [b"c"]


@pytest.mark.parametrize("silent", [False, True])
async def test_a_watching_pipeline_gives_its_connection_back(it, redis_server, silent):
    with closing(Proxy(redis_server.port)) as proxy:
        client = it.connect(proxy.port, max_connections=1)
        pipeline = client.pipeline()
        await it.call(pipeline.watch, "n")
        proxy.silent = silent
        await cut(it.call(pipeline.blpop, "nothing", SLOW))
        proxy.silent = False
        it.direct.set("n", 1)  # This would fail the next transaction, if the watch were left.
        assert await it.call(client.pipeline().incr("n").execute) == [2]


async def test_backoff_ends(it):
    client = it.connect(backoff=ConstantBackoff(SLOW), socket_timeout=SOON / 2)
    await cut(it.call(client.blpop, "nothing", SLOW))


@pytest.mark.parametrize("options", [{}, {"ssl": True}], ids=["tcp", "tls"])
async def test_connecting_ends(it, options):
    with socket.create_server(("127.0.0.1", 0), backlog=0) as deaf, ExitStack() as stack:
        if not options:  # With its queue full, the listener ignores the next connection.
            stack.enter_context(socket.create_connection(deaf.getsockname()))
        await cut(it.call(it.connect(deaf.getsockname()[1], **options).ping))


async def test_a_connection_made_in_a_deadline_keeps_the_users_timeout(it):
    client = it.connect()
    with deadline(3 * SOON):
        await it.call(client.ping)
    assert await it.call(client.blpop, "nothing", 3 * SOON) is None


async def test_the_wait_for_a_pool_is_named_and_keeps_its_own_timeout(it, redis_server):
    pool = it.package.BlockingConnectionPool(1, 4 * SOON, host="127.0.0.1", port=redis_server.port)
    client = it.package.Redis(connection_pool=pool)
    await it.call((holder := client.pubsub()).subscribe, "news")
    await cut(it.call(client.incr, "n"), "while waiting for the Redis pool")
    with pytest.raises(redis.ConnectionError, match="No connection"), deadline(SLOW):
        await it.call(client.incr, "n")
    assert holder.connection and it.direct.get("n") is None
    await it.call(pool.disconnect)


async def test_a_transaction_route_is_cut_only_in_the_wait_for_the_pool(it, redis_server):
    pool = it.package.BlockingConnectionPool(1, host="127.0.0.1", port=redis_server.port)
    client = it.package.Redis(connection_pool=pool)
    await it.call((holder := client.pubsub()).subscribe, "news")
    app = app_that(lambda: it.call(client.incr, "n"))
    await Caller(Middleware(app, budget=SOON, routes={"POST /": {"transaction": True}}), "POST")
    assert isinstance(await app.ended, DeadlineExceeded) and holder.connection
    await it.call(pool.disconnect)


async def test_waiting_for_a_lock_ends(it):
    assert it.direct.lock("lock").acquire()
    lock = it.client.lock("lock", sleep=SLOW)
    await cut(it.call(lock.acquire))
    with deadline(SLOW):
        assert not await it.call(lock.acquire, blocking=False)
        assert not await it.call(lock.acquire, blocking_timeout=1)
        it.direct.pexpire("lock", 30)
        assert await it.call(it.client.lock("lock", sleep=0.01).acquire, token="mine")
    assert it.direct.get("lock") == b"mine"


async def test_a_lock_that_was_taken_by_a_cut_command_is_released(it, monkeypatch):
    def set_with_no_reply(*args, **options):
        it.direct.set(*args, **options)
        return it.client.blpop("nothing", SLOW)

    monkeypatch.setattr(it.client, "set", set_with_no_reply)
    await cut(it.call(it.client.lock("lock").acquire))
    assert not it.direct.exists("lock")


@pytest.mark.parametrize("ending", ["cut", "cancelled", "overrun"])
async def test_a_lock_is_released_in_finally(it, ending):
    lock = it.client.lock("lock", thread_local=False)
    await it.call(lock.acquire)

    async def work():
        try:
            if ending == "cut":
                await it.call(it.client.blpop, "nothing", SLOW)
            elif ending == "cancelled":
                await asyncio.sleep(SLOW)
            else:
                time.sleep(2 * SOON)
        finally:
            await lock.release() if it.package is redis.asyncio else lock.release()

    assert it.direct.exists("lock")
    app = app_that(work)
    await Caller(Middleware(app, budget=SOON))
    await app.ended
    assert not it.direct.exists("lock")


async def test_a_subscriber_is_cut_but_not_once_the_response_has_started(it):
    pubsub, options = it.client.pubsub(), {"timeout": SLOW}
    await it.call(pubsub.subscribe, "news")
    await it.call(pubsub.get_message, **options)

    async def app(scope, receive, send):
        reading = asyncio.ensure_future(it.call(pubsub.get_message, **options))
        await asyncio.sleep(0.02)

        async def body():
            await asyncio.sleep(4 * SOON)
            it.direct.publish("news", "late")
            yield (await reading)["data"]

        await StreamingResponse(body())(scope, receive, send)

    assert (await Caller(Middleware(app, budget=3 * SOON))).body == b"late"
    await cut(it.call(pubsub.get_message, **options))


@pytest.fixture(scope="module")
def nodes(redis_server, tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("cluster")) as nodes:
        yield nodes


async def test_a_cluster_client_survives_its_cuts_and_mixes_up_no_replies(it, nodes):
    client = it.package.RedisCluster(host="127.0.0.1", port=nodes[0].port)
    for key in "ab":  # One on each node.
        await it.call(client.set, key, key)
        await cut(it.call(client.blpop, f"{{{key}}}nothing", SLOW))
    pipeline = client.pipeline()
    for key in "ab":
        await it.call(client.get, key)
        pipeline.execute_command("BLPOP", f"{{{key}}}nothing", SLOW)
    await cut(it.call(pipeline.execute))
    for node in nodes:
        eventually(lambda n=node: not n.client.info("clients")["blocked_clients"], SLOW / 2)
    assert [await it.call(client.get, key) for key in "ab"] == [b"a", b"b"]
    await it.call(getattr(client, "aclose", client.close))


async def test_a_silent_sentinel_holds_nobody(it):
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        sentinel = it.package.sentinel.Sentinel([deaf.getsockname()])
        await cut(it.call(sentinel.master_for("main").ping))


async def test_our_own_stores_are_never_cut(redis_server, instrumented, caplog):
    with deadline(0):
        assert RedisConnection(redis_server.url, "app").run("return 7", []) == 7
    redis_server.client.flushall()
    settings = {"store": redis_server.url, "name": "app"}
    app = Middleware(Response(), idempotency=True, rate=0.001, burst=2, **settings)
    with deadline(0):
        answers = [await Caller(app, "POST", headers={"idempotency-key": "k"}) for _ in range(3)]
    assert [(each.status, each.replayed) for each in answers] == [(200, 0), (200, 1), (429, 0)]
    assert len(redis_server.client.keys()) >= 2 and "Redis" not in caplog.text


def test_undo_brings_back_the_old_behaviour(redis_server):
    instrument("redis").undo()
    with deadline(0):
        assert redis_server.client.ping()


@pytest.mark.parametrize("ours_first", [True, False])
def test_it_works_beside_sentry(redis_server, monkeypatch, ours_first):
    from sentry_sdk.integrations.redis._sync_common import patch_redis_client

    for name in ("execute_command", "pipeline"):  # Sentry cannot undo its patch.
        monkeypatch.setattr(redis.Redis, name, getattr(redis.Redis, name))
    with ExitStack() as stack:
        if ours_first:
            stack.enter_context(instrument("redis"))
        patch_redis_client(redis.Redis, False, lambda *_: None)
        stack.enter_context(instrument("redis"))
        with pytest.raises(DeadlineExceeded), deadline(SOON):
            redis_server.client.blpop("nothing", 4)
