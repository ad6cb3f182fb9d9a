"""The keys of the writes that a keyed request makes."""

import asyncio

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from onbudget.retries.keys import new_key
from tests.middleware.calls import RANDOM_KEY, TRANSACTION, call

URLS = ["http://stock/reservations", "http://stock/reservations", "http://bank/charges"]


def write_and_roll_back(request):
    return Response(" ".join(new_key("POST", url) for url in URLS), 500)


async def in_the_loop(request):
    return write_and_roll_back(request)


@pytest.fixture(params=[write_and_roll_back, in_the_loop])
def shop(request, guard):
    app = Starlette(routes=[Route("/orders", request.param, methods=["POST"])])
    return lambda name="shop", **options: guard(app, routes=TRANSACTION, name=name, **options)


async def keys_sent(app, key="k", **request):
    answer = await call(app, key=key, **request)
    assert not answer.replayed
    return answer.body.split()


@pytest.mark.parametrize("nested", [False, True])
async def test_a_rerun_sends_the_same_keys_from_any_worker(guard, shop, nested):
    one, other = (guard(shop()) if nested else shop() for _ in range(2))
    first = await keys_sent(one, headers={"x-request-id": "1"})
    assert first == await keys_sent(one) == await keys_sent(other)
    assert len(set(first)) == len(URLS)


@pytest.mark.parametrize(("key", "same"), [(RANDOM_KEY, True), ("invoice-7", False)])
async def test_with_a_random_key_a_rerun_may_have_a_new_session_cookie(shop, key, same):
    app = shop()
    first, rerun = [await keys_sent(app, key, headers={"cookie": f"session={n}"}) for n in "12"]
    assert (first == rerun) == same


async def test_different_writes_never_share_a_key(shop):
    app, named = shop(), shop(caller_header="x-account")
    sent = [
        *await keys_sent(app),
        *await keys_sent(app, "another"),
        *await keys_sent(app, body=b"another"),
        *await keys_sent(app, headers={"host": "another.shop"}),
        *await keys_sent(app, RANDOM_KEY, headers={"authorization": "ann"}),
        *await keys_sent(app, RANDOM_KEY, headers={"authorization": "bob"}),
        *await keys_sent(named, headers={"x-account": "ann"}),
        *await keys_sent(named, headers={"x-account": "bob"}),
        *await keys_sent(shop("another")),
        *await keys_sent(app, None),
        *await keys_sent(app, None),
    ]
    assert len(set(sent)) == 11 * len(URLS)


async def test_the_next_request_on_a_connection_does_not_inherit_them(shop):
    app, following = shop(), []

    async def keep_alive(scope, receive, send):
        async def send_and_go_on(message):
            if message["type"] == "http.response.body":
                following.extend(await asyncio.create_task(keys_sent(app, None)))

        await app(scope, receive, send_and_go_on)

    for _ in range(2):
        await call(keep_alive, key="k")
    assert len(set(following)) == 2 * len(URLS)
