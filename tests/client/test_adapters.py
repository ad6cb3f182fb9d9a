"""What is particular to aiohttp or to requests."""

import asyncio
import pickle
from datetime import timedelta

import aiohttp
import pytest
import requests
import urllib3

from onbudget import DeadlineExceeded, Policy, Pool, deadline
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from tests.conftest import eventually
from tests.peer import closed_port, drip, hang, reply, reset


async def test_each_of_aiohttps_hedges_has_its_own_deadline_header(peer):
    server = peer(hang, reply())
    async with ClientSession(policy=Policy(timeouts=[0.3, 20], hedge=True)) as session:
        assert await (await session.get(server.url)).text() == "ok"
    first, second = (int(seen.headers["Request-Timeout-Ms"]) for seen in server.seen)
    assert second <= first - 299


async def test_aiohttp_streams_an_event_stream_by_default(peer):
    server = peer(drip(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n"))
    async with ClientSession() as session, session.get(server.url) as response:
        assert await response.content.readline() == b"data: 1\n"


@pytest.mark.parametrize("size", [5, 1_000_000])
@pytest.mark.parametrize("first", [0, 2])
async def test_aiohttps_body_is_read_once_and_not_after_release(peer, size, first):
    body = b"abcde" * (size // 5)
    url = peer(reply(body=body)).url
    async with ClientSession() as session:
        async with session.get(url) as response:
            assert await response.content.read(first) == body[:first]
            assert await response.read() == body[first:]
            assert (response.content.at_eof(), await response.content.read()) == (True, b"")
        async with session.get(url) as response:
            pass
        with pytest.raises(aiohttp.ClientConnectionError):
            await response.read()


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
            session.post(f"http://127.0.0.1:{closed_port()}")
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
    connect, read = caught.value.args[0]
    assert 0 < connect <= 1 and 0 < read <= 1


def test_streams_that_are_never_closed_use_up_no_slots(peer):
    server, session = peer(), Session(pool=Pool(max_per_host=2))
    assert [session.get(server.url, stream=True).status_code for _ in range(5)] == [200] * 5


def test_a_session_can_be_pickled(peer):
    server, session = peer(reply(503)), Session(policy=Policy(attempts=2, backoff=0))
    session.get(server.url)
    pickle.loads(pickle.dumps(session)).get(server.url)
    assert len(server.seen) == 4


def test_a_mounted_adapters_retries_give_way_to_ours_only_in_our_session(peer):
    retries = requests.adapters.Retry(total=4, status_forcelist=[503], allowed_methods=None)
    ours, plain = Session(policy=Policy(backoff=0)), requests.Session()
    adapter = requests.adapters.HTTPAdapter(max_retries=retries)
    for session in (ours, plain):
        session.mount("http://", adapter)
    server = peer(reply(503))
    assert (ours.get(server.url).status_code, len(server.seen)) == (503, 3)
    assert (ours.post(server.url).status_code, len(server.seen)) == (503, 4)
    assert ours.get(peer(reply(503, retry_after="600")).url).status_code == 503
    with pytest.raises(requests.exceptions.RetryError):
        plain.get(server.url)
    assert len(server.seen) == 9


def test_a_timeout_that_an_adapter_fills_in_comes_before_the_defaults(peer):
    class Defaulting(requests.adapters.HTTPAdapter):
        def send(self, request, timeout=None, **options):
            return super().send(request, timeout=30 if timeout is None else timeout, **options)

    server, session = peer(), Session()
    session.mount("http://", Defaulting())
    session.get(server.url)
    session.get(server.url, policy=Policy(total=9))
    with deadline(15):
        session.get(server.url)
    left = [int(seen.headers["Request-Timeout-Ms"]) / 1000 for seen in server.seen]
    assert left == pytest.approx([30, 9, 15], abs=2)


@pytest.mark.parametrize("timeout", ["30", timedelta(seconds=30), (1, 2, 3), 0, -1, True])
def test_a_timeout_that_requests_refuses_is_refused(peer, timeout):
    with pytest.raises(ValueError, match=r"(?i)timeout"):
        Session().get(peer().url, timeout=timeout)


@pytest.mark.parametrize(
    ("timeout", "left"),
    [((1, None), None), ((1, 20), 20), (urllib3.Timeout(total=20), 20), (0.5, 5)],
)
def test_each_form_of_requests_timeout(peer, timeout, left):
    Session().get((server := peer()).url, timeout=timeout)
    assert seconds_left(server) == (left and pytest.approx(left, abs=2))


@pytest.mark.parametrize(
    ("timeout", "left"),
    [({"total": None}, None), ({"total": 0}, None), ({"total": 20}, 20), ({"sock_read": 20}, 20)],
)
async def test_each_form_of_aiohttps_timeout(peer, timeout, left):
    async with ClientSession(timeout=aiohttp.ClientTimeout(**timeout)) as session:
        await session.get((server := peer()).url)
    assert seconds_left(server) == (left and pytest.approx(left, abs=2))


def seconds_left(server):
    header = server.seen[0].headers["Request-Timeout-Ms"]
    return header and int(header) / 1000


async def test_aiohttps_own_total_ends_a_call_as_ours_does(peer):
    async with ClientSession(timeout=aiohttp.ClientTimeout(total=0.2)) as session:
        with pytest.raises(DeadlineExceeded, match="total of 200 ms"):
            await session.get(peer(hang).url)


@pytest.mark.parametrize("name", ["http_proxy", "HTTP_PROXY", "All_Proxy"])
def test_requests_sees_a_proxy_variable_that_is_set_between_calls(peer, monkeypatch, name):
    server, proxy, session = peer(), peer(), Session()
    session.get(server.url)
    monkeypatch.setenv(name, proxy.url)
    session.get(server.url)
    assert (len(server.seen), len(proxy.seen)) == (1, 1)


async def test_aiohttp_closes_surplus_connections_that_were_busy_for_a_long_time(peer):
    server = peer(reply(after=0.3))
    async with ClientSession(pool=Pool(max_idle_per_host=1)) as session:
        await asyncio.gather(*(session.get(server.url) for _ in range(3)))
        idle = session.connector._conns.values()
        await asyncio.to_thread(eventually, lambda: sum(map(len, list(idle))) == 1)
