"""`first_chunk_timeout` and `stall_timeout` on every client. Peers stall for 30 s."""

import asyncio
import gzip
import io
import itertools
import zlib
from contextlib import asynccontextmanager
from functools import partial

import httpx2
import pytest

import onbudget
from onbudget import ConfigError, DeadlineExceeded, Middleware, Policy, Pool, deadline
from onbudget.client import streams
from onbudget.client.aiohttp import ClientSession
from onbudget.client.httpx import exchanges
from onbudget.client.requests import Session
from tests.client.conftest import Aiohttp, AsyncHttpx, SyncHttpx
from tests.client.http2_peer import Http2Peer
from tests.conftest import eventually
from tests.middleware.calls import call as ask
from tests.peer import drip, events, hang, pings, reply, reset

PING, ONE, TWO = b": ping\n\n", b"data: one\n\n", b"data: two\n\n"
SOON = 0.1


@asynccontextmanager
async def opened(client, url, method="GET"):
    """The status, and a function that reads the next chunk, or `b""` at the end."""
    session = client.client
    if type(client) is Aiohttp:
        async with session.request(method, url, stream=True) as response:
            yield response.status, response.content.readany
    elif type(client) is AsyncHttpx:
        async with session.stream(method, url) as response:
            yield response.status_code, partial(anext, response.aiter_bytes(), b"")
    elif type(client) is SyncHttpx:
        with session.stream(method, url) as response:
            yield response.status_code, partial(asyncio.to_thread, next, response.iter_bytes(), b"")
    else:
        with session.request(method, url, stream=True) as response:
            chunks = response.iter_content(512)
            yield response.status_code, partial(asyncio.to_thread, next, chunks, b"")


async def read_all(client, url, method="GET", into=None):
    body = bytearray() if into is None else into
    async with opened(client, url, method) as (_, read):
        while chunk := await read():
            body += chunk
    return body


async def hung_up(server, request=0):
    await asyncio.to_thread(eventually, lambda: server.seen[request].hung_up)


def gzipped(parts):
    pack = zlib.compressobj(wbits=31)
    return [
        pack.compress(part) + pack.flush(zlib.Z_SYNC_FLUSH) if isinstance(part, bytes) else part
        for part in parts
    ]


async def test_a_ladder_rescues_a_stream_that_only_pings(connect, peer):
    server = peer(events(*pings()), events(PING, 0.01, ONE[:4], 0.01, ONE[4:] + TWO[:3], TWO[3:]))
    client = connect(timeouts=[0.5, 20], first_chunk_timeout=20)
    assert await read_all(client, server.url) == PING + ONE + TWO
    await hung_up(server)


@pytest.mark.parametrize(
    "step", [hang, events(*gzipped([PING, *pings()]), content_encoding="gzip")]
)
async def test_the_first_chunk_timeout_cuts_every_attempt(connect, peer, step):
    client = connect(attempts=2, first_chunk_timeout=SOON, total=20, pool=Pool(max_per_host=1))
    with pytest.raises(DeadlineExceeded, match="first_chunk_timeout") as caught:
        await read_all(client, peer(step).url)
    assert isinstance(caught.value, client.timeout_error)
    assert caught.value.limit == "first_chunk"
    assert [attempt.outcome for attempt in caught.value.attempts] == ["cut", "cut"]


@pytest.mark.parametrize(("method", "keys"), [("GET", False), ("POST", True), ("POST", False)])
async def test_a_break_before_the_first_content_is_retried_as_usual(connect, peer, method, keys):
    server = peer(events(PING, b"data: ha", 0.02, reset), events(ONE, 0.01, TWO))
    client = connect(first_chunk_timeout=20, idempotency_keys=keys)
    if method == "GET" or keys:
        assert await read_all(client, server.url, method) == ONE + TWO
    else:
        with pytest.raises(client.broken_error):
            await read_all(client, server.url, method)
        assert len(server.seen) == 1


async def test_a_break_after_the_first_content_is_not_retried(connect, peer):
    def reset_when_told(handler):
        eventually(lambda: body)
        reset(handler)

    body, server = bytearray(), peer(events(ONE, reset_when_told))
    client = connect(first_chunk_timeout=20, stall_timeout=20)
    with pytest.raises(client.broken_error):
        await read_all(client, server.url, into=body)
    assert (body, len(server.seen)) == (ONE, 1)


async def test_what_does_not_wait_for_an_event(connect, peer, monkeypatch):
    monkeypatch.setattr(streams, "MOST_HELD", 80)
    client = connect(attempts=1, first_chunk_timeout=10)
    for step, status in [
        (events(hang, status=400), 400),
        (events(hang, status=503), 503),
        (reply(204, b"", content_type="text/event-stream"), 204),
        (events(PING, hang, content_type="application/x-ndjson"), 200),
        (events(PING * 10, hang), 200),
        (events(PING, 0.01), 200),
    ]:
        async with opened(client, peer(step).url) as (got, _):
            assert got == status
    server = peer(events(hang))
    server.RequestHandlerClass = type(
        "Head", (server.RequestHandlerClass,), {"do_HEAD": server.RequestHandlerClass.do_GET}
    )
    assert await read_all(client, server.url, "HEAD") == b""


async def test_every_kind_of_body_arrives_intact_and_keeps_its_connection(connect, peer):
    body = PING + b"".join(b"data: %d\n\n" % number for number in range(30_000))
    packed, kind = gzip.compress(body, 1), {"content_type": "text/event-stream"}
    server = peer(
        events(body[:5], 0.01, body[5:]),
        events(packed[:5], 0.01, packed[5:], content_encoding="gzip"),
        reply(body=body, **kind),
        reply(body=packed, content_encoding="gzip", **kind),
    )
    client = connect(first_chunk_timeout=20, stall_timeout=20)
    assert [await read_all(client, server.url) == body for _ in range(4)] == [True] * 4
    assert len({request.port for request in server.seen}) == 1


@pytest.mark.parametrize(
    ("step", "first"),
    [
        (events(ONE, *pings(b"event: ping\r\ndata: {}\r\n\r\n")), 20),
        (events(*gzipped([ONE, *pings()]), content_encoding="gzip"), None),
        (drip(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n" + ONE + b":"), 20),
        (events(ONE, hang, content_type="text/plain"), None),
    ],
)
async def test_a_stall_ends_the_stream_and_frees_its_slot(connect, peer, step, first):
    server = peer(step, reply())
    client = connect(first_chunk_timeout=first, stall_timeout=SOON, pool=Pool(max_per_host=1))
    async with opened(client, server.url) as (_, read):
        assert (await read()).startswith(ONE)
        with pytest.raises(DeadlineExceeded, match="stalled: no content for 100 ms") as caught:
            while await read():
                pass
        assert isinstance(caught.value, client.timeout_error) and caught.value.limit == "stall"
        assert len(server.seen) == 1
        assert (await client("GET", server.url)).body == b"ok"


async def test_only_the_wait_for_the_server_counts_towards_a_stall(connect, peer):
    """The reader is slower than the limit, and so is the whole stream."""

    def rest_when_told(handler):
        eventually(lambda: told)
        handler.wfile.write(b"%x\r\n%b\r\n0\r\n\r\n" % (len(TWO), TWO))

    told, server = [], peer(events(ONE, rest_when_told))
    client = connect(first_chunk_timeout=20, stall_timeout=0.3)
    async with opened(client, server.url) as (_, read):
        assert await read() == ONE
        told.append(True)
        await asyncio.sleep(0.35)
        assert [await read(), await read()] == [TWO, b""]


async def test_a_response_that_is_not_streamed_has_neither_limit(connect, peer):
    server = peer(events(0.05, b"a", 0.05, b"b", content_type="text/plain"))
    client = connect(first_chunk_timeout=0.01, stall_timeout=0.01, total=20)
    assert (await client("GET", server.url)).body == b"ab"


@pytest.mark.parametrize("connect", [AsyncHttpx, Aiohttp], indirect=True)
async def test_a_hedge_rescues_a_stream_and_closes_the_loser(connect, peer):
    server = peer(events(*pings()), events(ONE, 0.01, TWO))
    client = connect(timeouts=[0.3, 20], hedge=True, first_chunk_timeout=20, stall_timeout=20)
    assert await read_all(client, server.url) == ONE + TWO
    await hung_up(server)


@pytest.mark.parametrize("connect", [AsyncHttpx, SyncHttpx], indirect=True)
async def test_httpx2s_default_read_timeout_yields_to_our_limits(connect, peer, monkeypatch):
    short = type(exchanges.DEFAULT_TIMEOUT)(0.03)
    for module in (exchanges, onbudget.client.httpx.clients):
        monkeypatch.setattr(module, "DEFAULT_TIMEOUT", short)
    url = peer(events(0.1, ONE, 0.1, TWO)).url
    assert await read_all(connect(first_chunk_timeout=20, stall_timeout=20), url) == ONE + TWO
    body, url = bytearray(), peer(events(0.1, ONE, hang)).url
    with pytest.raises(httpx2.ReadTimeout) as caught:
        await read_all(connect(first_chunk_timeout=20), url, into=body)
    assert body == ONE and not isinstance(caught.value, DeadlineExceeded)


@pytest.mark.parametrize(("start", "limit"), [(PING, "first_chunk"), (ONE, "stall")])
async def test_a_transport_whose_sockets_we_cannot_reach_is_checked_between_chunks(start, limit):
    def answer(request):
        body = itertools.chain([start], itertools.repeat(PING))
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body)

    first = 20 if start == ONE else 0.02
    policy = Policy(attempts=1, first_chunk_timeout=first, stall_timeout=0.001)
    client = onbudget.Client(policy=policy, transport=httpx2.MockTransport(answer))
    with pytest.raises(DeadlineExceeded) as caught, client.stream("GET", "http://llm") as response:
        response.read()
    assert caught.value.limit == limit


async def test_aiohttp_knows_an_event_stream_without_being_told(peer):
    policy = Policy(attempts=1, first_chunk_timeout=SOON, total=20)
    async with ClientSession(policy=policy) as session:
        with pytest.raises(DeadlineExceeded) as caught:
            await session.get(peer(events(*pings())).url)
        assert caught.value.limit == "first_chunk"
        url = peer(events(PING, ONE, 0.02, TWO)).url
        async with session.get(url, policy=Policy(first_chunk_timeout=20)) as response:
            chunks = [chunk async for chunk, _ in response.content.iter_chunks() if chunk]
        assert chunks == [PING, ONE, TWO]


def test_requests_raw_body_and_cookies_work_as_before(peer):
    packed = gzip.compress(ONE + TWO)
    url = peer(events(packed, content_encoding="gzip", set_cookie="a=b"), events(ONE, TWO)).url
    with Session(policy=Policy(first_chunk_timeout=20)) as session:
        raw = session.get(url, stream=True).raw
        assert raw.read(3) + raw.read() == packed and session.cookies["a"] == "b"
        assert io.BufferedReader(session.get(url, stream=True).raw).read() == ONE + TWO


@pytest.mark.parametrize("kind", [AsyncHttpx, SyncHttpx])
async def test_http2_streams_stall_too(kind):
    def one_event(link, request):
        with link.lock:
            head = [(":status", "200"), ("content-type", "text/event-stream")]
            link.h2.send_headers(request.stream, head)
            link.h2.send_data(request.stream, ONE)
            link.flush()

    server, body = Http2Peer([one_event]), bytearray()
    client = kind(
        policy=Policy(first_chunk_timeout=20, stall_timeout=SOON), http1=False, http2=True
    )
    try:
        with pytest.raises(DeadlineExceeded, match="stalled"):
            await read_all(client, server.url, into=body)
        assert body == ONE
    finally:
        await client.close()
        server.close()


def mocked(*parts, **policy):
    async def body():
        for part in parts:
            if isinstance(part, bytes):
                yield part
            else:
                await asyncio.sleep(part)

    def answer(request):
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body())

    return AsyncHttpx(policy=Policy(**policy), transport=httpx2.MockTransport(answer))


@pytest.mark.looptime
async def test_no_default_cuts_a_first_chunk_timeout():
    with pytest.raises(DeadlineExceeded, match="attempt 3: no content in 30 s") as caught:
        await read_all(mocked(1000, first_chunk_timeout=30), "http://llm")
    assert caught.value.limit == "first_chunk"
    assert Policy(first_chunk_timeout=30).header_limit > 30


@pytest.mark.looptime
async def test_the_deadline_and_the_total_end_at_the_first_content():
    client = mocked(1, ONE, *[9, TWO] * 5, first_chunk_timeout=5, stall_timeout=10, total=2)
    with deadline(3):
        assert await read_all(client, "http://llm") == ONE + TWO * 5
    with deadline(0.5), pytest.raises(DeadlineExceeded) as caught:
        await read_all(client, "http://llm")
    assert caught.value.limit == "budget"


@pytest.mark.looptime
async def test_waits_between_pings_add_up_to_a_stall(looptime):
    client = mocked(ONE, *[3, PING] * 9, stall_timeout=10)
    async with opened(client, "http://llm") as (_, read):
        with pytest.raises(DeadlineExceeded):
            while await read():
                await asyncio.sleep(100)
    assert looptime == 4 * 100 + 10


@pytest.mark.looptime
@pytest.mark.parametrize("setting", ["first_chunk_timeout", "stall_timeout"])
async def test_the_log_of_a_504_names_the_setting(setting, caplog):
    async def app(scope, receive, send):
        await read_all(mocked(1000, attempts=1, **{setting: 1}), "http://llm")

    with caplog.at_level("INFO", "onbudget"):
        assert (await ask(Middleware(app, budget=10), "GET /")).status == 504
    assert f"raise `{setting}` in its policy" in caplog.text


@pytest.mark.looptime
async def test_a_decorated_function_has_neither_limit():
    @onbudget.retry(Policy(first_chunk_timeout=1, stall_timeout=1))
    async def slow():
        return await asyncio.sleep(2, "done")

    assert await slow() == "done"


@pytest.mark.parametrize("setting", ["first_chunk_timeout", "stall_timeout"])
def test_zero_is_refused(setting):
    with pytest.raises(ConfigError, match=setting):
        Policy(**{setting: 0})
