"""A key that follows a 307 or 308."""

import pytest
from starlette.responses import RedirectResponse, Response

from tests.middleware.calls import RANDOM_KEY, Handler, call, client_for

either_key = pytest.mark.parametrize("key", ["invoice-7", RANDOM_KEY])


def site(runs, moves):
    """Redirects each `host/path` in `moves`, and notes every request that reaches it."""

    async def app(scope, receive, send):
        runs.append(place := dict(scope["headers"])[b"host"].decode() + scope["path"])
        answer = RedirectResponse(moves[place]) if place in moves else Response("made")
        await answer(scope, receive, send)

    return app


@either_key
@pytest.mark.parametrize(
    ("start", "end"),
    [("eu.shop", "us.shop"), ("shop", "shop:8443"), ("10.0.0.1:8000", "10.0.0.2:8000")],
)
async def test_each_host_of_a_redirect_runs_once(guard, key, start, end):
    app = guard(site(runs := [], {f"{start}/orders": f"http://{end}/orders"}))
    async with client_for(app) as client:
        for _ in range(2):
            reply = await client.post(f"http://{start}/orders", headers={"idempotency-key": key})
            assert reply.text == "made"
    assert runs == [f"{start}/orders", f"{end}/orders"]


@pytest.mark.parametrize(
    ("location", "runs"),
    [
        ("https://SHOP/orders", 2),
        ("https://shop:443/orders/", 2),
        ("https://public/orders/", 2),
        ("/orders/", 2),
        ("//other/orders", 1),
        ("http://[/orders", 1),
    ],
)
async def test_only_a_redirect_to_itself_frees_the_key(guard, location, runs):
    app = guard(handler := Handler(308, [(b"location", location.encode())]))
    for _ in range(2):
        await call(app, key="k", headers={"host": "shop:80", "x-forwarded-host": "public"})
    assert handler.runs == runs


@pytest.mark.parametrize(
    "change",
    [
        {"body": b"other"},
        {"target": "PUT /new"},
        {"target": "POST /new?all=1"},
        {"headers": {"host": "ann.shop", "x-brand": "b"}},
        {"headers": {"host": "bob.shop"}},
    ],
)
async def test_only_the_same_request_may_be_the_next_hop(guard, change):
    app = guard(site(runs := [], {"ann.shop/old": "/new"}))
    hop = {"target": "POST /new", "key": "k", "headers": {"host": "ann.shop"}}
    await call(app, **hop | {"target": "POST /old"})
    assert (await call(app, **hop | change)).problem == (422, "key_reused")
    assert (await call(app, **hop)).body == b"made"
    assert runs == ["ann.shop/old", "ann.shop/new"]


async def test_a_hop_may_change_the_url_that_a_proxy_reports_and_lose_a_slash(guard):
    app = guard(site([], {"shop/old": "/new/", "shop/new/": "/new"}))
    for path, status in [("/old", 307), ("/new/", 307), ("/new", 200)]:
        headers = {"host": "shop", "x-original-url": path}
        assert (await call(app, f"POST {path}", "k", headers=headers)).status == status
