"""A retry goes somewhere else, on every client."""

import asyncio
import itertools
import os
import socket

import aiohttp
import httpx2
import pytest

from onbudget import AsyncClient, Client, Policy
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from onbudget.retries import replicas
from tests.client.conftest import Aiohttp
from tests.peer import hang, reply, reset


def per_connection(*steps):
    """A balancer that gives each new connection to the next replica."""
    turns = itertools.cycle(steps)

    def step(handler):
        if not hasattr(handler, "replica"):
            handler.replica = next(turns)
        handler.replica(handler)

    return step


@pytest.fixture
def resolve(monkeypatch):
    """`resolve(*addresses)` makes them the addresses of the name `service.test`."""
    real = socket.getaddrinfo

    def give(*addresses):
        def look_up(host, *args, **options):
            hosts = addresses if host in ("service.test", b"service.test") else [host]
            options.pop("flags", None)
            return [found for each in hosts for found in real(each, *args[:4], **options)]

        monkeypatch.setattr(socket, "getaddrinfo", look_up)

    return give


@pytest.mark.parametrize("sick", [reply(503), reply(500, b"x" * 100_000), reset])
async def test_serial_calls_leave_a_sick_replica(connect, peer, sick):
    server, client = peer(per_connection(sick, reply(), reply(), reply())), connect()
    assert [(await client("GET", server.url)).status for _ in range(20)] == [200] * 20
    assert len(server.seen) == 21


async def test_writes_that_are_not_retried_leave_it_too(connect, peer):
    server, client = peer(per_connection(reply(503), reply())), connect()
    statuses = [(await client("POST", server.url, b"order")).status for _ in range(5)]
    assert statuses == [503, 200, 200, 200, 200]


async def test_a_sick_replica_does_not_attract_concurrent_calls(connect, peer):
    healthy = reply(after=0.01)
    server, client = peer(per_connection(reply(503), healthy, healthy, healthy)), connect()

    async def caller():
        return [(await client("GET", server.url)).status for _ in range(25)]

    statuses = [*itertools.chain(*await asyncio.gather(*(caller() for _ in range(6))))]
    assert statuses.count(200) >= 0.98 * 150
    assert len(server.seen) < 170


@pytest.mark.parametrize("sick", [reply(503), reset, hang])
async def test_a_retry_goes_to_another_address_of_the_name(connect, peer, resolve, sick):
    first = peer(sick)
    second = peer(port=first.port, host="127.0.0.3")
    resolve("127.0.0.1", "127.0.0.2", "127.0.0.3")  # Nothing listens on the one in the middle.
    client = connect(timeouts=[1, 20])
    for _ in range(5):
        assert (await client("GET", f"http://service.test:{first.port}")).status == 200
    assert (len(first.seen), len(second.seen)) == (1, 5)


@pytest.mark.parametrize("dead", [reset, hang])
async def test_a_retry_takes_none_of_the_connections_that_died_in_the_pool(connect, peer, dead):
    await survives_a_dead_pool(connect(timeouts=[1, 20]), peer, dead)


async def test_aiohttp_avoids_dead_connections_in_the_users_own_connector(peer):
    client = Aiohttp(connector=aiohttp.TCPConnector(limit=7), policy=Policy(attempts=2))
    await survives_a_dead_pool(client, peer, reset)
    assert client.client.connector.limit == 7
    await client.close()


async def survives_a_dead_pool(client, peer, dead):
    known, warming = set(), True

    def step(handler):
        if warming:
            known.add(handler)
            reply(after=0.1)(handler)
        else:
            (dead if handler in known else reply())(handler)

    server = peer(step)
    await asyncio.gather(*(client("GET", server.url) for _ in range(4)))
    warming = False
    assert len(known) > 1
    assert (await client("GET", server.url)).status == 200
    if dead is reset:  # One broken connection is enough to distrust the others.
        writes = await asyncio.gather(*(client("POST", server.url) for _ in range(4)))
        assert [write.status for write in writes] == [200] * 4


async def test_an_outage_does_not_become_a_storm_of_handshakes(connect, peer, monkeypatch):
    monkeypatch.setattr(replicas, "RECONNECTS", 10)
    monkeypatch.setattr(replicas, "RECONNECTS_PER_SECOND", 0)
    server, client = peer(reply(503)), connect(attempts=1, breaker=False)
    for _ in range(30):
        await client("GET", server.url)
    assert len({seen.port for seen in server.seen}) == 11


async def test_a_balancer_that_counts_connections_does_not_choose_the_sick_one_again(connect, peer):
    connections = [[], []]

    def least_connections(handler):
        if not any(handler in each for each in connections):
            for each in connections:
                each[:] = [other for other in each if not other.hung_up_within(0.05)]
            min(connections, key=len).append(handler)
        reply(503 if handler in connections[0] else 200)(handler)

    assert (await connect()("GET", peer(least_connections).url)).status == 200


async def test_a_whole_pool_of_connections_to_a_sick_address_is_left(connect, peer, resolve):
    first = peer(reply(503, after=0.2))
    peer(port=first.port, host="127.0.0.2")
    resolve("127.0.0.1", "127.0.0.2")
    client, url = connect(attempts=1), f"http://service.test:{first.port}"
    await asyncio.gather(*(client("GET", url) for _ in range(30)))
    assert [(await client("GET", url)).status for _ in range(5)] == [200] * 5


def test_an_address_that_failed_comes_last_for_a_while():
    known = replicas.Replicas()
    known.avoid("a", 0)
    assert (known.best_first("abc", 1), known.avoids_any(1)) == (["b", "c", "a"], True)
    assert (known.best_first("cab", 31), known.avoids_any(31)) == (["c", "a", "b"], False)


async def test_a_429_keeps_its_connection(connect, peer):
    server = peer(reply(429), reply())
    await connect()("GET", server.url)
    assert server.seen[0].port == server.seen[1].port


def in_a_child(call):
    if (child := os.fork()) == 0:
        try:
            call()
        finally:
            os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(
    "make", [Client, Session, lambda: Client(transport=httpx2.HTTPTransport())]
)
def test_a_forked_child_does_not_use_its_parents_connection(peer, make):
    server = peer()
    with make() as client:
        client.get(server.url)
        in_a_child(lambda: client.get(server.url))
        client.get(server.url)
    before, child, after = (seen.port for seen in server.seen)
    assert before == after != child


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["httpx2", "transport", "aiohttp"])
def test_a_forked_child_on_its_parents_event_loop_opens_its_own_connection(peer, kind):
    async def make():
        if kind == "aiohttp":
            return ClientSession()
        return AsyncClient(transport=httpx2.AsyncHTTPTransport() if kind == "transport" else None)

    async def call():
        await client.get(server.url)

    server = peer()
    with asyncio.Runner() as runner:
        client = runner.run(make())
        runner.run(call())
        in_a_child(lambda: runner.run(call()))
        runner.run(client.close() if kind == "aiohttp" else client.aclose())
    assert len({seen.port for seen in server.seen}) == 2
