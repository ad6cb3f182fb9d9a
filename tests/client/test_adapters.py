"""What is particular to aiohttp or to requests."""

import asyncio
import pickle

import pytest
import requests

from onbudget import DeadlineExceeded, Policy, Pool
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from tests.conftest import eventually
from tests.peer import drip, free_port, hang, reply, reset


async def test_each_of_aiohttps_hedges_has_its_own_deadline_header(peer):
    server = peer(hang, reply())
    async with ClientSession(policy=Policy(timeouts=[0.3, 20], hedge=True)) as session:
        assert await (await session.get(server.url)).text() == "ok"
    first, second = (int(seen.headers["Request-Timeout-Ms"]) for seen in server.seen)
    assert second <= first - 299


async def test_aiohttp_streams_an_event_stream_unasked(peer):
    server = peer(drip(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n"))
    async with ClientSession() as session, session.get(server.url) as response:
        assert await response.content.readline() == b"data: 1\n"


async def test_aiohttp_closes_surplus_idle_connections(peer):
    server = peer(reply(after=0.05))
    async with ClientSession(pool=Pool(max_idle=2)) as session:
        await asyncio.gather(*(session.get(server.url) for _ in range(6)))
        idle = session.connector._conns.values()
        await asyncio.to_thread(eventually, lambda: sum(map(len, list(idle))) == 2)


def test_a_failover_does_not_pass_for_a_write_that_was_never_sent(peer):
    backup = peer(reset)
    with Session(policy=Policy(backoff=0)) as session, pytest.raises(requests.ConnectionError):
        try:
            session.post(f"http://127.0.0.1:{free_port()}")
        except requests.ConnectionError:
            session.post(backup.url)
    assert len(backup.seen) == 1


def test_the_total_holds_for_a_mounted_adapter_and_for_digest_auth(peer):
    challenge = reply(401, www_authenticate='Digest realm="r", nonce="n", qop="auth"')
    server = peer(challenge, drip(b"HTTP/1.1 200 OK\r\nX: "))
    with Session(policy=Policy(total=0.5)) as session, pytest.raises(DeadlineExceeded):
        session.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=20))
        session.get(server.url, auth=requests.auth.HTTPDigestAuth("user", "word"))


def test_an_adapter_of_another_kind_is_given_the_time_left():
    class Custom(requests.adapters.BaseAdapter):
        def send(self, request, timeout, **options):
            raise LookupError(timeout)

    session = Session(policy=Policy(total=1))
    session.mount("http://", Custom())
    with pytest.raises(LookupError) as caught:
        session.get("http://test")
    assert all(0 < seconds <= 1 for seconds in caught.value.args[0])


def test_streams_that_are_never_closed_use_up_no_places(peer):
    server, session = peer(), Session(pool=Pool(max_per_host=2))
    assert [session.get(server.url, stream=True).status_code for _ in range(5)] == [200] * 5


def test_a_session_can_be_pickled(peer):
    server, session = peer(reply(503)), Session(policy=Policy(attempts=2, backoff=0))
    session.get(server.url)
    pickle.loads(pickle.dumps(session)).get(server.url)
    assert len(server.seen) == 4
