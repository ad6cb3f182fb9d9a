"""HTTP/2 is as reliable as HTTP/1.1. Writes have no key here, so none may be sent twice."""

import asyncio
import gc
import io
import random
import socket
from collections import Counter

import httpx2
import pytest
from h2.errors import ErrorCodes

from onbudget import AsyncClient, Policy, Pool
from tests.client.conftest import AsyncHttpx, SyncHttpx
from tests.client.http2_peer import Http2Peer, Link
from tests.conftest import eventually
from tests.peer import closed_port, reply

HTTP2 = {"http1": False, "http2": True}
ONCE = Policy(attempts=1, total=30)
ok = Link.answer


def hold(link, request):
    pass


def refuse(link, request):
    link.reset(request, ErrorCodes.REFUSED_STREAM)


def leave_before(link, request):
    link.go_away(max(request.stream - 2, 0))


def leave_then_answer(link, request):
    link.go_away(request.stream)
    link.answer(request)


@pytest.fixture
def server():
    peers = []

    def start(*steps, **options):
        peers.append(Http2Peer(steps or [ok], **options))
        return peers[-1]

    yield start
    for each in peers:
        each.close()


@pytest.fixture(params=[AsyncHttpx, SyncHttpx])
async def client(request):
    client = request.param(policy=Policy(backoff=0, total=30), **HTTP2)
    yield client
    await client.close()


async def arrivals(peer, count):
    await asyncio.to_thread(eventually, lambda: len(peer.seen) >= count)


@pytest.mark.parametrize("body", [lambda: b"order", lambda: io.BytesIO(b"order")])
@pytest.mark.parametrize("steps", [[ok, refuse], [ok, leave_before], [leave_before, refuse]])
async def test_a_write_that_was_not_processed_is_sent_again(client, server, steps, body):
    peer = server(*steps, ok)
    while len(peer.seen) < 3:
        assert (await client("POST", peer.url, body())).status == 200
    assert [seen.body for seen in peer.seen] == [b"order"] * 3


@pytest.mark.parametrize("step", [refuse, leave_before])
async def test_a_body_that_is_spent_is_not_sent_again_empty(client, server, step):
    async def chunks():
        yield b"once"

    peer = server(ok, step, ok)
    await client("GET", peer.url)
    with pytest.raises(httpx2.RemoteProtocolError):
        await client("PUT", peer.url, iter([b"once"]) if type(client) is SyncHttpx else chunks())
    assert len(peer.seen) == 2


@pytest.mark.parametrize("step", [refuse, leave_before])
async def test_a_server_that_refuses_everything_gets_only_the_policys_attempts(
    client, server, step
):
    peer = server(step)
    with pytest.raises(httpx2.RemoteProtocolError):
        await client("POST", peer.url, b"order")
    assert len(peer.seen) == 3


@pytest.mark.parametrize(
    "step",
    [
        lambda link, request: link.reset(request, ErrorCodes.INTERNAL_ERROR),
        lambda link, request: (link.go_away(request.stream), link.sock.shutdown(socket.SHUT_RDWR)),
        lambda link, request: link.sock.sendall(b"\0\0\x01\x08\0\0\0\0\0x"),
    ],
)
async def test_a_write_that_may_have_been_processed_is_not(client, server, step):
    peer = server(step, ok)
    with pytest.raises(httpx2.TransportError):
        await client("POST", peer.url, b"order")
    assert len(peer.seen) == 1


async def test_an_answer_after_goaway_arrives(client, server):
    peer = server(leave_then_answer)
    for _ in range(3):
        assert (await client("POST", peer.url, b"order", policy=ONCE)).body == b"ok"
    assert len(peer.seen) == len(peer.links) == 3


@pytest.mark.parametrize("politely", [True, False])
async def test_a_connection_that_was_closed_while_idle_costs_no_write(client, server, politely):
    peer = server()
    await client("GET", peer.url)
    if politely:
        peer.links[0].go_away(1)
    peer.links[0].sock.shutdown(socket.SHUT_RDWR)
    await asyncio.sleep(0.05)
    assert (await client("POST", peer.url, b"order", policy=ONCE)).status == 200


async def test_large_bodies_go_both_ways_on_one_connection(client, server):
    peer, body = server(lambda link, r: link.answer(r, body=r.body)), random.randbytes(3 * 2**20)
    for _ in range(4):  # In all, more than a stream's window.
        assert (await client("POST", peer.url, body)).body == body
    assert len(peer.links) == 1


async def test_an_answer_that_comes_before_the_upload_ends_is_returned(client, server):
    def too_large(link, request):
        link.answer(request, 413)
        link.reset(request, ErrorCodes.NO_ERROR)
        link.last = 0

    assert (await client("POST", server(on_headers=too_large).url, b"x" * 2**22)).status == 413


async def test_a_retry_leaves_the_connection_that_failed(client, server):
    peer = server(lambda link, r: link.answer(r, 503 if link is peer.links[0] else 200))
    assert (await client("GET", peer.url)).status == 200


@pytest.mark.parametrize("max_streams", [1, 7, 100])
async def test_more_calls_than_a_connection_has_streams_all_run_at_once(server, max_streams):
    peer, calls = server(hold, max_streams=max_streams), 2 * max_streams + 20
    async with AsyncClient(**HTTP2, policy=ONCE) as client:
        posts = asyncio.gather(*(client.post(peer.url) for _ in range(calls)))
        await arrivals(peer, calls)
        for request in peer.seen:
            request.link.answer(request)
        assert [response.status_code for response in await posts] == [200] * calls
    assert len(peer.links) == -(-calls // max_streams)


async def test_a_call_that_waits_for_the_pool_gets_the_first_free_stream(server):
    peer = server(hold, hold, ok, max_streams=2)
    async with AsyncClient(**HTTP2, policy=ONCE, pool=Pool(max_per_host=1)) as client:
        calls = [asyncio.create_task(client.get(peer.url)) for _ in range(3)]
        await arrivals(peer, 2)
        peer.links[0].answer(peer.seen[0])
        await arrivals(peer, 3)
        peer.links[0].answer(peer.seen[1])
        assert [response.text for response in await asyncio.gather(*calls)] == ["ok"] * 3


async def test_a_call_that_ends_early_resets_its_stream_and_no_other(server):
    peer = server(hold)
    async with AsyncClient(**HTTP2, policy=ONCE) as client:
        patient = asyncio.create_task(client.post(peer.url))
        await arrivals(peer, 1)
        with pytest.raises(httpx2.ReadTimeout):
            await client.post(peer.url, timeout=httpx2.Timeout(30, read=0.1))
        await asyncio.to_thread(eventually, lambda: peer.seen[1:] and peer.seen[1].cancelled)
        peer.links[0].answer(peer.seen[0])
        assert ((await patient).text, len(peer.links)) == ("ok", 1)


@pytest.mark.parametrize("seed", range(3))
async def test_under_renewals_and_cancellations_each_write_runs_once_and_gets_its_own(server, seed):
    def upon(link, request):
        if request.stream >= 21:
            link.go_away(request.stream)

    peer = server(lambda link, r: link.answer(r, body=r.body), max_streams=8, on_headers=upon)
    draw = random.Random(seed)

    async def write(number):
        task = asyncio.create_task(client.post(peer.url, content=b"%d" % number))
        if draw.random() < 0.3:
            for _ in range(draw.randrange(30)):
                await asyncio.sleep(0)
            if task.cancel():
                return await asyncio.wait([task])
        assert (await task).text == str(number)
        return None

    async with AsyncClient(**HTTP2, policy=ONCE) as client:
        for start in range(0, 300, 30):
            await asyncio.gather(*map(write, range(start, start + 30)))
    assert set(Counter(seen.body for seen in peer.seen).values()) == {1}


async def test_calls_that_wait_for_one_connection_share_its_failure():
    async with AsyncClient(**HTTP2, policy=ONCE) as client:
        url = f"http://127.0.0.1:{closed_port()}"
        calls = (client.post(url) for _ in range(5))
        errors = await asyncio.gather(*calls, return_exceptions=True)
    assert [type(error) for error in errors] == [httpx2.ConnectError] * 5


async def test_a_server_that_turns_out_to_speak_http1_serves_calls_side_by_side(peer, tls):
    def once_all_have_come(handler):
        eventually(lambda: len(plain.seen) >= 10)
        reply()(handler)

    plain = peer(once_all_have_come, tls=tls.server)
    async with AsyncClient(http2=True, verify=tls.client, policy=ONCE) as client:
        responses = await asyncio.gather(*(client.post(plain.url) for _ in range(10)))
    assert {response.http_version for response in responses} == {"HTTP/1.1"}


async def test_closing_the_client_leaves_no_task(server):
    before = asyncio.all_tasks()
    async with AsyncClient(**HTTP2) as client:
        await client.get(server().url)
    await asyncio.sleep(0.01)
    assert asyncio.all_tasks() == before


async def test_a_wrong_length_fails_only_its_own_call_and_a_304_has_no_body(server):
    def promising(status):
        return lambda link, r: link.answer(r, status, b"", [("content-length", "9")])

    peer = server(hold, promising(304), promising(200))
    async with AsyncClient(**HTTP2, policy=ONCE) as client:
        neighbour = asyncio.create_task(client.post(peer.url))
        await arrivals(peer, 1)
        assert (await client.get(peer.url)).status_code == 304
        with pytest.raises(httpx2.RemoteProtocolError):
            await client.get(peer.url)
        peer.links[0].answer(peer.seen[0])
        assert (await neighbour).text == "ok"


async def test_a_client_that_is_never_closed_releases_its_connection(server):
    peer = server()
    await AsyncClient(**HTTP2).get(peer.url)
    await asyncio.sleep(0)
    gc.collect()
    await asyncio.to_thread(eventually, lambda: peer.links[0].sock.fileno() < 0)
