"""What httpx2 can do, our clients can still do; and the pool under them."""

import asyncio
import gzip
import io
import random
import select
import socket
import sys
from unittest.mock import AsyncMock, patch

import httpx2
import pytest
from httpx2.websockets import WebSocketUpgradeError

import onbudget
from onbudget import AsyncClient, Client, DeadlineExceeded, Policy, Pool, deadline
from onbudget.retries.dependency import MAX_ORIGINS, Origins
from tests.conftest import eventually
from tests.peer import closed_port, drip, free_port, hang, reply, reset

QUICK = Policy(backoff=0.001)


@pytest.mark.parametrize(
    "body",
    [
        lambda: {"json": {"sku": "é"}},
        lambda: {"data": {"sku": "a b"}},
        lambda: {"data": {"a": "b"}, "files": {"file": io.BytesIO(b"x" * 100_000)}},
    ],
)
async def test_every_attempt_sends_the_same_bytes(fetch, peer, body):
    server = peer(reset, reply())
    await fetch("PUT", server.url, **body())
    assert server.seen[0].body == server.seen[1].body != b""


async def test_a_multipart_body_from_a_pipe_is_sent_once(fetch, peer):
    class Pipe(io.RawIOBase):
        def read(self, size, chunks=[b"", b"once"]):  # noqa: B006
            return chunks.pop()

    server = peer(reply(503), reply())
    assert (await fetch("PUT", server.url, files={"file": Pipe()})).status_code == 503
    assert len(server.seen) == 1


async def test_tls_options_apply(fetch, peer, tls):
    server = peer(tls=tls.server)
    assert (await fetch("GET", server.url, {"verify": tls.client})).text == "ok"
    assert (await fetch("GET", server.url, {"verify": False})).text == "ok"


async def test_proxy_variables_apply(fetch, peer, monkeypatch):
    proxy, direct = peer(reply(503), reply(body=b"proxied")), peer()
    monkeypatch.setenv("HTTP_PROXY", proxy.url)
    assert (await fetch("GET", direct.url + "/x")).text == "proxied"
    assert proxy.seen[1].path == direct.url + "/x"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    assert (await fetch("GET", direct.url)).text == "ok"


async def test_tls_through_a_proxy(fetch, peer, tls):
    server = peer(tls=tls.server)

    def tunnel(handler):
        handler.close_connection = True
        with socket.create_connection(("127.0.0.1", server.port)) as far:
            handler.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: handler.connection, handler.connection: far}
            while data := (side := select.select(list(other), [], [], 20)[0][0]).recv(65536):
                other[side].sendall(data)

    proxy = peer(tunnel)
    assert (await fetch("GET", server.url, {"proxy": proxy.url, "verify": tls.client})).text == "ok"
    assert [seen.method for seen in proxy.seen] == ["CONNECT"]


async def test_compression_hooks_and_auth_work_and_hooks_see_the_call_once(peer):
    server = peer(reply(503), reply(body=gzip.compress(b"packed"), content_encoding="gzip"))
    hooks = {"response": [httpx2.Response.raise_for_status]}
    with Client(policy=QUICK, event_hooks=hooks, auth=("user", "word")) as client:
        response = client.get(server.url)
    assert response.text == "packed"
    assert response.elapsed.total_seconds() > 0
    assert "gzip" in server.seen[1].headers["Accept-Encoding"]
    assert server.seen[1].headers["Authorization"].startswith("Basic ")


async def test_a_transport_of_the_users_own_gets_the_rules(fetch):
    statuses = iter([503, 200])
    transport = httpx2.MockTransport(lambda request: httpx2.Response(next(statuses)))
    assert (await fetch("GET", "http://test", {"transport": transport})).status_code == 200


class Wrapped(httpx2.BaseTransport):
    def __init__(self):
        self.inner = httpx2.HTTPTransport()
        self.handle_request, self.close = self.inner.handle_request, self.inner.close


@pytest.mark.parametrize(
    ("transport", "stall"),
    [
        (httpx2.HTTPTransport, drip(b"HTTP/1.1 200 OK\r\nX: ")),
        (Wrapped, hang),
        (Wrapped, drip(b"HTTP/1.1 200 OK\r\nContent-Length: 600\r\n\r\n")),
    ],
)
def test_the_total_holds_on_a_sync_transport_of_the_users_own(peer, transport, stall):
    client = Client(transport=transport(), policy=Policy(total=0.2))
    with client, pytest.raises(DeadlineExceeded):
        client.get(peer(stall).url)


@pytest.mark.looptime
async def test_the_default_limits_and_a_timeout_that_outlives_them(looptime):
    async def slow(request):
        await asyncio.sleep(20)
        return httpx2.Response(200)

    client = AsyncClient(transport=httpx2.MockTransport(slow), base_url="http://test")
    with pytest.raises(httpx2.ReadTimeout, match="attempt 1: no answer in 5 s") as caught:
        await client.get("/")
    assert (looptime, caught.value.limit, caught.value.request.method) == (5, "total", "GET")
    with pytest.raises(DeadlineExceeded) as caught:
        await client.post("/", policy=Policy(header_timeout=3))
    assert (looptime, caught.value.limit) == (8, "headers")
    assert (await client.get("/", timeout=30)).status_code == 200


async def test_an_sdk_that_builds_and_sends_its_own_requests_gets_the_policy(peer):
    server = peer(reset, reply())
    async with AsyncClient(policy=Policy(backoff=0, idempotency_keys=True)) as client:
        assert isinstance(client, httpx2.AsyncClient)
        request = httpx2.Request("POST", server.url, json={})
        for _ in range(2):
            assert (await client.send(request, stream=True)).status_code == 200
    assert len({seen.headers["Idempotency-Key"] for seen in server.seen}) == 2
    assert "Idempotency-Key" not in request.headers


def test_request_methods_can_be_mocked_as_coroutines():
    with patch.object(AsyncClient, "get") as get:
        assert isinstance(get, AsyncMock)


async def test_a_discarded_or_losing_response_is_closed():
    responses = []

    class Body(httpx2.AsyncByteStream):
        async def __aiter__(self):
            yield b""

    async def answer(request):
        responses.append(httpx2.Response(503 if len(responses) < 2 else 200, stream=Body()))
        return responses[-1]

    for policy in (QUICK, Policy(timeouts=[5, 5, 5], backoff=0, hedge=True)):
        responses.clear()
        client = AsyncClient(transport=httpx2.MockTransport(answer), policy=policy)
        async with client.stream("GET", "http://test"):
            assert [response.is_closed for response in responses] == [True, True, False]


async def test_a_hedge_hangs_up_on_the_loser_and_never_doubles_an_unkeyed_write(peer):
    server = peer(hang, reply(), reply(after=0.4))
    async with AsyncClient(policy=Policy(timeouts=[0.3, 20], hedge=True)) as client:
        assert (await client.get(server.url)).text == "ok"
        await asyncio.to_thread(eventually, lambda: server.seen[0].hung_up)
        await client.post(server.url)
    assert [seen.method for seen in server.seen] == ["GET", "GET", "POST"]


def test_a_thousand_calls_in_a_row_use_one_connection(peer):
    server = peer()

    async def run():
        async with AsyncClient() as client:
            for _ in range(1000):
                await client.get(server.url)

    asyncio.run(run())
    assert len({seen.port for seen in server.seen}) == 1


async def test_cancelled_requests_leak_no_slots(peer):
    server, draw = peer(reply(after=0.003)), random.Random(1)
    async with AsyncClient(pool=Pool(max_per_host=5), policy=Policy(total=20)) as client:

        async def cancelled_at_random():
            task = asyncio.create_task(client.get(server.url))
            for _ in range(draw.randrange(40)):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)

        for _ in range(40):
            await asyncio.gather(*(cancelled_at_random() for _ in range(8)))
        request = client.build_request("GET", server.url)
        held = [await client.send(request, stream=True) for _ in range(5)]
        assert [response.status_code for response in held] == [200] * 5


async def test_httpx_limits_apply_across_hosts(peer):
    one, other = peer(), peer()
    async with AsyncClient(limits=httpx2.Limits(max_connections=1)) as client:
        async with client.stream("GET", one.url):
            with deadline(0.05), pytest.raises(httpx2.PoolTimeout):
                await client.get(other.url)
            waiting = asyncio.create_task(client.get(other.url))
            await asyncio.sleep(0.01)
        assert (await waiting).text == "ok"


async def test_surplus_idle_connections_are_closed_and_the_rest_keep_alive(peer):
    server = peer()
    async with AsyncClient(pool=Pool(max_idle_per_host=2)) as client:
        request = client.build_request("GET", server.url)
        held = [await client.send(request, stream=True) for _ in range(4)]
        sockets = [r.extensions["network_stream"].get_extra_info("socket") for r in held]
        assert sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        for response in held:
            await response.aread()
        await asyncio.sleep(0)
        assert [sock.fileno() >= 0 for sock in sockets] == [False, False, True, True]


def test_a_client_outlives_an_event_loop_and_the_deadline_of_its_first_call(peer):
    server, client = peer(), AsyncClient(policy=Policy(attempts=1))

    async def call(seconds):
        with deadline(seconds):
            return (await client.get(server.url)).request.headers["Request-Timeout-Ms"]

    assert int(asyncio.run(call(2))) <= 2000 < int(asyncio.run(call(4)))


async def test_http2_shares_a_connection_and_survives_cut_attempts(spawn, tmp_path, tls):
    tls.cert.private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    port = free_port()
    command = ["-m", "hypercorn", "tests.serve.app:bare", "-b", f"127.0.0.1:{port}"]
    server = spawn([sys.executable, *command, "--certfile", str(pem), "--keyfile", str(pem)])
    eventually(lambda: "Running on" in server.log)
    options = {"base_url": f"https://127.0.0.1:{port}", "http2": True, "verify": tls.client}
    async with AsyncClient(**options, policy=Policy(total=20)) as client:
        responses = await asyncio.gather(*(client.get("/sleep?s=0.05") for _ in range(10)))
        assert {response.http_version for response in responses} == {"HTTP/2"}
        assert len({response.json()["port"] for response in responses}) == 1

        for _ in range(3):  # More abandoned streams than a server allows open at once.
            with deadline(0.2):
                calls = (client.get("/sleep?s=30") for _ in range(40))
                errors = await asyncio.gather(*calls, return_exceptions=True)
            assert all(isinstance(error, onbudget.DeadlineExceeded) for error in errors)
        assert (await client.get("/sleep")).status_code == 200
    with Client(**options) as client:
        assert client.get("/sleep").http_version == "HTTP/2"


@pytest.mark.looptime
async def test_an_sdk_sees_httpx2s_default_timeout_and_so_passes_its_own():
    async def slow(request):
        await asyncio.sleep(20)
        return httpx2.Response(200)

    client = AsyncClient(transport=httpx2.MockTransport(slow), base_url="http://test")
    assert client.timeout == httpx2.Client().timeout
    for timeout in (600, None):
        assert (await client.send(client.build_request("POST", "/", timeout=timeout))).is_success


def test_a_streamed_body_has_httpx2s_read_timeout(peer):
    with Client() as client, client.stream("GET", peer().url) as response:
        assert response.request.extensions["timeout"]["read"] == 5


async def test_a_token_fetched_from_another_origin_does_not_give_it_our_headers(fetch, peer):
    issuer, api = peer(), peer()

    class Token(httpx2.Auth):
        def auth_flow(self, request):
            yield httpx2.Request("POST", issuer.url)
            yield request

    await fetch("POST", api.url, auth=Token(), headers={"Idempotency-Key": "mine"})
    assert api.seen[0].headers["Idempotency-Key"] == "mine"
    assert issuer.seen[0].headers["Request-Timeout-Ms"] is None


@pytest.mark.looptime
async def test_a_hedges_quick_4xx_waits_for_the_first_attempt_and_a_file_is_not_hedged():
    sent = []

    async def answer(request):
        sent.append(first := not sent)
        await asyncio.sleep(1 if first else 0)
        return httpx2.Response(204 if first else 404)

    policy = Policy(timeouts=[0.1, 2, 2], hedge=True, backoff=0)
    client = AsyncClient(transport=httpx2.MockTransport(answer), policy=policy)
    assert ((await client.delete("http://test")).status_code, len(sent)) == (204, 2)
    sent.clear()  # The first attempt is cut before the second reads the file, and so cannot win.
    assert (await client.put("http://test", content=io.BytesIO(b"x"))).status_code == 404


@pytest.mark.looptime
async def test_an_interrupting_deadline_still_lists_the_attempts():
    client = AsyncClient(transport=httpx2.MockTransport(lambda request: asyncio.sleep(9)))
    with pytest.raises(httpx2.TimeoutException, match="attempt 1: no answer in 300 ms"):
        async with deadline(0.3):
            await client.get("http://test")


async def test_waits_for_the_pool_do_not_open_the_breaker(peer):
    server = peer()
    async with AsyncClient(pool=Pool(max_per_host=1)) as client:
        async with client.stream("GET", server.url):
            for _ in range(60):
                with pytest.raises(httpx2.PoolTimeout):
                    await client.get(server.url, policy=Policy(attempts=1), timeout=0.001)
        assert (await client.get(server.url)).is_success


async def test_idle_connections_and_origins_are_bounded_over_all_hosts(peer):
    servers = [peer(), peer()]
    async with AsyncClient(pool=Pool(max_idle=1)) as client:
        for server in servers * 2:
            await client.get(server.url)
    assert len({seen.port for seen in servers[0].seen}) == 2

    origins = Origins()
    first = origins.get(("http", "host-0"), QUICK)
    for number in range(MAX_ORIGINS + 1):
        origins.get(("http", f"host-{number}"), QUICK)
    assert origins.get(("http", "host-0"), QUICK) is not first


@pytest.mark.looptime
@pytest.mark.parametrize(
    ("method", "attempts", "starts"), [("GET", 3, [0]), ("POST", 8, [0]), ("GET", 8, [0, 3.1])]
)
async def test_the_default_header_timeout_cuts_only_if_an_equal_retry_can_follow(
    method, attempts, starts
):
    began = []

    async def answer(request):
        began.append(asyncio.get_running_loop().time())
        return await asyncio.sleep(4 if len(began) == 1 else 0, httpx2.Response(200))

    client = AsyncClient(transport=httpx2.MockTransport(answer), policy=Policy(attempts=attempts))
    assert (await client.request(method, "http://test")).status_code == 200
    assert began == pytest.approx(starts, abs=0.05)


@pytest.mark.looptime
@pytest.mark.parametrize("hint", [{}, {"retry-after": "1"}])
@pytest.mark.parametrize("takes", [0.35, 0.6, 1.0, 60])
async def test_a_cut_write_gets_its_answer_if_it_ends_within_the_ladder(looptime, takes, hint):
    sent = []

    async def answer(request):
        sent.append(now := asyncio.get_running_loop().time())
        await asyncio.sleep(takes if len(sent) == 1 else 0.001)
        return httpx2.Response(201 if now >= takes else 409, headers=hint)

    policy = Policy(timeouts=[0.3, 1], backoff=0, idempotency_keys=True)
    response = await AsyncClient(transport=httpx2.MockTransport(answer), policy=policy).post(
        "http://test"
    )
    assert response.status_code == (201 if takes < 1.3 else 409)
    assert float(looptime) <= 1.3 and len(sent) <= 12


async def test_a_transports_own_retries_do_not_multiply_ours():
    async_transport, events = httpx2.AsyncHTTPTransport(retries=5), []

    async def async_trace(event, facts):
        events.append(event)

    with pytest.raises(httpx2.ConnectError):
        await AsyncClient(transport=async_transport, policy=QUICK).get(
            f"http://127.0.0.1:{closed_port()}", extensions={"trace": async_trace}
        )
    with pytest.raises(httpx2.ConnectError):
        Client(transport=httpx2.HTTPTransport(retries=5), policy=QUICK).get(
            f"http://127.0.0.1:{closed_port()}", extensions={"trace": lambda e, _: events.append(e)}
        )
    assert events.count("connection.connect_tcp.started") == 6


def test_a_websockets_handshake_takes_a_policy(peer):
    server, client = peer(reply(503)), onbudget.Client()
    policy = onbudget.Policy(attempts=2, backoff=0)
    with pytest.raises(WebSocketUpgradeError), client.websocket(server.url, policy=policy):
        pass
    assert len(server.seen) == 2


@pytest.mark.parametrize("size", [10, 100_000])
def test_a_write_that_could_not_connect_is_unsent_whatever_an_earlier_attempt_uploaded(size):
    class Transport(httpx2.BaseTransport):
        statuses = iter([429, None, 200])

        def handle_request(self, request):
            if (status := next(self.statuses)) is None:
                raise httpx2.ConnectError("refused")
            assert len(b"".join(request.stream)) == size
            return httpx2.Response(status, headers={"Retry-After": "0"})

    with Client(transport=Transport(), policy=QUICK) as client:
        assert client.post("http://127.0.0.1/", content=b"x" * size).status_code == 200
