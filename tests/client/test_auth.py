"""Auth runs again for each attempt, and never turns a retry into a new write."""

import asyncio
import hashlib
import io
import itertools
import pickle
import threading
from contextlib import suppress

import aiohttp
import httpx2
import pytest
import requests

from onbudget import AsyncClient, Client, Policy
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from tests.client.conftest import Aiohttp
from tests.peer import hang, reply, reset

QUICK = Policy(backoff=0)
KEYED = Policy(backoff=0, idempotency_keys=True)
KEY = "Idempotency-Key"


def signing(connect, sign):
    """The options with which a client runs `sign(request)`."""

    def auth(request):
        sign(request)
        return request

    if connect.kind is Aiohttp:
        return {"middlewares": [lambda request, send: send(auth(request))]}
    return {"auth": auth}


def headers_of(server, name):
    return [seen.headers[name] for seen in server.seen]


async def test_each_attempt_is_signed_again_from_the_unsigned_request(connect, peer):
    server, nonces = peer(reply(503), reset, reply()), itertools.count()

    def sign(request):
        request.headers["Signed"] = f"{request.headers.get('Signed')} {next(nonces)}"

    await connect()("PUT", server.url, b"data", **signing(connect, sign))
    assert headers_of(server, "Signed") == ["None 0", "None 1", "None 2"]
    assert [seen.body for seen in server.seen] == [b"data"] * 3


@pytest.mark.parametrize("ours", [True, False])
async def test_a_key_that_auth_makes_is_the_same_on_every_attempt(connect, peer, ours):
    server, keys = peer(reset, reply()), itertools.count()
    options = signing(connect, lambda request: request.headers.update({KEY: f"k{next(keys)}"}))
    await connect(idempotency_keys=ours)("POST", server.url, b"order", **options)
    assert headers_of(server, KEY) == ["k0", "k0"]


async def test_a_hedge_has_its_own_signature(connect, peer):
    server, nonces = peer(hang, reply()), itertools.count()
    options = signing(connect, lambda request: request.headers.update({"n": str(next(nonces))}))
    await connect(timeouts=[0.5, 20], hedge=connect.is_async)("GET", server.url, **options)
    assert headers_of(server, "n") == ["0", "1"]


async def test_a_signature_in_the_query_is_replaced_and_hooks_keep_their_work(peer):
    server, nonces = peer(reply(503), reply()), itertools.count()

    def sign(request):
        request.url = request.url.copy_add_param("nonce", next(nonces))
        return request

    hooks = {"request": [lambda request: request.headers.update({"Request-Id": "7"})]}
    Client(policy=QUICK, auth=sign, event_hooks=hooks).get(server.url + "/?a=1")
    assert [seen.path for seen in server.seen] == ["/?a=1&nonce=0", "/?a=1&nonce=1"]
    assert headers_of(server, "Request-Id") == ["7", "7"]


async def test_a_redirect_to_another_origin_is_not_signed_on_its_retry(connect, peer):
    away = peer(reply(503), reply())
    home = peer(reply(307, location=away.url))

    def sign(request):
        if str(request.url).startswith(home.url) or connect.kind is not Aiohttp:
            request.headers["Authorization"] = "secret"

    await connect()("GET", home.url, **signing(connect, sign))
    assert headers_of(away, "Authorization") == [None, None]


async def test_a_flow_that_holds_a_lock_and_fetches_a_token_runs_again(fetch, peer):
    issuer = peer(reply(body=b"one"), reply(body=b"two"))
    api, lock = peer(reply(503), reply()), threading.Lock()

    class Token(httpx2.Auth):
        requires_response_body = True

        def auth_flow(self, request):
            assert lock.acquire(blocking=False)
            try:
                request.headers["Token"] = (yield httpx2.Request("POST", issuer.url)).text
                yield request
            finally:
                lock.release()

    assert (await fetch("GET", api.url, auth=Token())).status_code == 200
    assert headers_of(api, "Token") == ["one", "two"]


class Challenged(httpx2.Auth):
    def auth_flow(self, request):
        if (response := (yield request)).status_code == 401:
            request.headers["Answer"] = response.headers["Challenge"]
            yield request


async def test_the_answer_to_a_challenge_survives_a_retry(fetch, peer):
    server = peer(reply(401, challenge="c"), reply(503), reply())
    await fetch("GET", server.url, auth=Challenged())
    assert headers_of(server, "Answer") == [None, "c", "c"]


async def test_a_write_keeps_its_key_through_a_challenge(fetch, peer):
    server = peer(reset, reply(401, challenge="c"), reply())
    await fetch("POST", server.url, {"policy": KEYED}, auth=Challenged())
    first, *others = headers_of(server, KEY)
    assert first and others == [first, first]


async def test_an_auth_that_reads_the_body_gets_all_of_it_each_time(fetch, peer):
    class Hashing(httpx2.Auth):
        requires_request_body = True

        def auth_flow(self, request):
            request.headers["Digest"] = hashlib.sha256(request.content).hexdigest()
            yield request

    server = peer(reply(503), reply())
    await fetch("PUT", server.url, files={"f": io.BytesIO(b"data")}, auth=Hashing())
    digests = [hashlib.sha256(seen.body).hexdigest() for seen in server.seen]
    assert headers_of(server, "Digest") == digests == [digests[0]] * 2


def test_requests_signs_a_file_again_and_keeps_changes_to_a_prepared_request(peer):
    def sign(request):
        request.headers["Digest"] = request.body.read().decode()
        request.body.seek(0)
        return request

    server, session = peer(reply(503), reply()), Session(policy=QUICK)
    request = requests.Request("PUT", server.url, data=io.BytesIO(b"data"), auth=sign)
    prepared = session.prepare_request(request)
    prepared.headers["Later"] = "yes"
    pickle.dumps(session.send(prepared))
    seen = [(s.headers["Digest"], s.headers["Later"], s.body) for s in server.seen]
    assert seen == [("data", "yes", b"data")] * 2


def test_requests_counts_digest_auths_nonce_on_each_attempt(peer):
    challenge = reply(401, www_authenticate='Digest realm="r", nonce="n", qop="auth"')
    server = peer(challenge, reply(503), reply())
    Session(policy=QUICK).get(server.url, auth=requests.auth.HTTPDigestAuth("user", "word"))
    _, second, third = headers_of(server, "Authorization")
    assert "nc=00000001" in second and "nc=00000002" in third


async def test_an_aiohttp_middleware_may_raise_for_a_status_and_fetch_a_token(peer):
    issuer, api = peer(), peer(reply(503), reply(), reply(503))

    async def middleware(request, send):
        await session.post(issuer.url, middlewares=())
        response = await send(request)
        response.raise_for_status()
        return response

    async with ClientSession(policy=QUICK, middlewares=[middleware]) as session:
        assert await (await session.get(api.url)).text() == "ok"
        with pytest.raises(aiohttp.ClientResponseError):
            await session.get(api.url)
        await asyncio.sleep(0)
    assert len(api.seen) == len(issuer.seen) == 5


def counting():
    nonces = itertools.count()

    def sign(request):
        request.headers["Authorization"] = f"session {next(nonces)}"
        return request

    return sign


def test_a_retry_keeps_an_identity_and_a_body_that_were_set_after_auth(peer):
    def as_another(request):
        request.headers["Authorization"] = "another"

    def redact(request):
        request.stream = httpx2.ByteStream(b"****")

    server = peer(*[reply(503), reply()] * 3)
    for hook in (as_another, redact):
        client = Client(policy=QUICK, auth=counting(), event_hooks={"request": [hook]})
        client.put(server.url, content=b"4242")
    session = Session(policy=QUICK)
    prepared = session.prepare_request(requests.Request("GET", server.url, auth=counting()))
    as_another(prepared)
    session.send(prepared)
    seen = [(seen.headers["Authorization"], seen.body) for seen in server.seen]
    assert seen[:2] == [("another", b"4242")] * 2
    assert seen[2:4] == [("session 0", b"****"), ("session 1", b"****")]
    assert seen[4:] == [("another", b"")] * 2


@pytest.mark.parametrize("keeps_a_key", [True, False])
async def test_a_signature_always_covers_the_key_that_is_sent(connect, peer, keeps_a_key):
    server, numbers = peer(reset, reply()), itertools.count()

    def sign(request):
        if not (keeps_a_key and KEY in request.headers):
            request.headers[KEY] = f"k{next(numbers)}"
        request.headers["Signed"] = f"{request.headers[KEY]} {next(numbers)}"

    await connect()("POST", server.url, b"order", **signing(connect, sign))
    assert headers_of(server, "Signed") == ["k0 1", "k0 2" if keeps_a_key else "k0 1"]


class SecondRun(httpx2.Auth):
    def __init__(self, trouble):
        self.steps = [lambda: asyncio.sleep(0), trouble]

    async def async_auth_flow(self, request):
        await self.steps.pop(0)()
        yield request


@pytest.mark.looptime
@pytest.mark.parametrize("trouble", [lambda: asyncio.sleep(60), lambda: 1 / 0])
async def test_trouble_with_a_hedges_auth_does_not_cost_the_first_answer(looptime, trouble):
    transport = httpx2.MockTransport(lambda request: asyncio.sleep(0.3, httpx2.Response(200)))
    client = AsyncClient(transport=transport, policy=Policy(timeouts=[0.1, 1], hedge=True))
    assert (await client.get("http://test", auth=SecondRun(trouble))).is_success
    assert looptime == 0.3


@pytest.mark.looptime
async def test_a_flow_that_a_hedge_left_waiting_for_a_token_sends_nothing_more():
    class Token(httpx2.Auth):
        def auth_flow(self, request):
            yield httpx2.Request("GET", "http://issuer/token")
            yield request

    def answer(request):
        paths.append(request.url.path)
        return asyncio.sleep([0, 0.3, 60, 0][len(paths) - 1], httpx2.Response(200))

    paths, policy = [], Policy(timeouts=[0.25, 1], hedge=True)
    client = AsyncClient(transport=httpx2.MockTransport(answer), policy=policy)
    await client.put("http://api/order", auth=Token())
    assert paths == ["/token", "/order", "/token"]


@pytest.mark.looptime
@pytest.mark.parametrize("policy", [{}, {"timeouts": [0.1, 9], "hedge": True}])
async def test_the_total_interrupts_auth_that_runs_again(looptime, policy):
    transport = httpx2.MockTransport(lambda request: httpx2.Response(503))
    client = AsyncClient(transport=transport, policy=Policy(total=1, **policy))
    with suppress(httpx2.TimeoutException):  # A hedged call still has its 503 to return.
        await client.get("http://test", auth=SecondRun(lambda: asyncio.sleep(60)))
    assert looptime == 1
