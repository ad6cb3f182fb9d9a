"""`on_attempt=` and `retry_if=`, on every client."""

import asyncio
import dataclasses
import pickle
from contextlib import nullcontext

import aiohttp
import httpx2
import pytest
import requests
import urllib3

from onbudget import ConfigError, DeadlineExceeded, Pool, deadline
from tests.peer import hang, reply, reset


def status_of(response):
    return getattr(response, "status_code", None) or response.status


def pending(response):
    return status_of(response) == 202


async def test_each_attempt_gives_one_frozen_record(connect, peer):
    server, seen = peer(reply(503), reset, hang, reply()), []
    client = connect(timeouts=[5, 5, 0.2, 5], hooks={"on_attempt": seen.append})
    await client("GET", f"{server.url}/orders/42?token=secret")
    assert [(each.number, each.outcome, each.status) for each in seen] == [
        *((1, "failed", 503), (2, "failed", None), (3, "cut", None), (4, "answered", 200))
    ]
    assert [each.pause is None for each in seen] == [False, False, False, True]
    assert {(each.method, each.route) for each in seen} == {("GET", "/orders/{id}")}
    assert seen[0].reason == "status 503" and server.url.endswith(seen[0].dependency)
    assert seen[2].duration >= 0.199 and seen[3].start >= seen[2].start + seen[2].duration
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].status = 200


async def test_an_error_holds_the_same_records_even_after_pickling(connect, peer):
    server, seen = peer(hang), []
    with pytest.raises(DeadlineExceeded) as caught:
        await connect(timeouts=[0.05, 0.05], hooks={"on_attempt": seen.append})("GET", server.url)
    assert len(seen) == 2 and pickle.loads(pickle.dumps(caught.value)).attempts == tuple(seen)


async def test_a_broken_hook_does_not_lose_the_answer_to_a_write(connect, peer, caplog):
    server = peer(reply(201))
    assert (await connect(hooks={"on_attempt": lambda _: 1 / 0})("POST", server.url)).status == 201
    assert "ZeroDivisionError" in caplog.text


async def test_retry_if_adds_a_retry_and_is_not_asked_about_other_failures(connect, peer):
    server, asked = peer(reply(202), reply(503), reply(200)), []
    client = connect(hooks={"retry_if": lambda r: asked.append(status_of(r)) or pending(r)})
    assert (await client("GET", server.url)).status == 200
    assert asked == [202, 200]


async def test_the_last_rejected_response_is_returned_readable(connect, peer):
    server = peer(reply(202, body=b"soon"))
    answer = await connect(hooks={"retry_if": pending})("GET", server.url)
    assert (answer.status, answer.body, len(server.seen)) == (202, b"soon", 3)


async def test_retry_if_repeats_a_write_only_under_its_key(connect, peer):
    server = peer(reply(202, **{"x-should-retry": "true"}))
    await connect(hooks={"retry_if": pending})("POST", server.url)
    assert len(server.seen) == 1
    await connect(idempotency_keys=True, hooks={"retry_if": pending})("POST", server.url)
    assert len(server.seen) == 4
    assert len({seen.headers["idempotency-key"] for seen in server.seen[1:]}) == 1


async def test_retry_if_does_not_repeat_a_body_that_is_gone(connect, peer):
    async def chunks():
        yield b"once"

    server, body = peer(reply(202)), chunks() if connect.is_async else iter([b"once"])
    await connect(hooks={"retry_if": pending})("PUT", server.url, body)
    assert [seen.body for seen in server.seen] == [b"once"]


@pytest.mark.parametrize("headers", [{"retry-after": "60"}, {"x-should-retry": "false"}])
async def test_retry_if_obeys_the_dependency_and_the_deadline(connect, peer, headers):
    server = peer(reply(202, **headers))
    with deadline(30):
        answer = await connect(total=120, hooks={"retry_if": pending})("GET", server.url)
    assert (answer.status, len(server.seen)) == (202, 1)


async def test_retry_if_spends_the_quota_and_leaves_the_breaker_closed(connect, peer):
    server, client = peer(reply(202)), connect(backoff=0, hooks={"retry_if": pending})
    assert [(await client("GET", server.url)).status for _ in range(60)] == [202] * 60
    assert 80 <= len(server.seen) < 100  # Without a quota it would be 180.


async def test_retry_if_is_not_asked_about_a_redirect_that_is_followed(connect, peer):
    server = peer(reply(302, location="/there"), reply())
    client = connect(hooks={"retry_if": lambda response: status_of(response) != 200})
    assert (await client("GET", server.url)).status == 200
    assert [seen.path for seen in server.seen] == ["/", "/there"]


async def test_an_error_in_retry_if_reaches_the_caller_and_frees_the_connection(connect, peer):
    server, client = (
        peer(reply()),
        connect(Pool(max_per_host=1), hooks={"retry_if": lambda _: 1 / 0}),
    )
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            await client("GET", server.url)
    assert len(server.seen) == 2


async def test_retry_if_may_be_async_where_it_can_be_awaited(connect, peer):
    async def later(response):
        return pending(response)

    if connect.is_async:
        answer = await connect(hooks={"retry_if": later})("GET", peer(reply(202), reply()).url)
        assert answer.status == 200
    else:
        with pytest.raises(ConfigError, match="cannot await retry_if"):
            connect(hooks={"retry_if": later})
    with pytest.raises(ConfigError, match="on_attempt is not awaited"):
        connect(hooks={"on_attempt": later})
    with pytest.raises(ConfigError, match="retry_if = 503 must be a function"):
        connect(hooks={"retry_if": 503})


async def test_a_connection_error_in_retry_if_does_not_repeat_a_write(connect, peer):
    """It may come from a call that `retry_if` makes, and says nothing about the write."""
    unsent = {
        "Aiohttp": aiohttp.ConnectionTimeoutError(),
        "Requests": requests.ConnectTimeout(),
    }.get(connect.kind.__name__, httpx2.ConnectError("refused"))

    def retry_if(response):
        raise unsent from urllib3.exceptions.ConnectTimeoutError()

    server = peer(reply(201))
    with pytest.raises(type(unsent)):
        await connect(hooks={"retry_if": retry_if})("POST", server.url, b"order")
    assert len(server.seen) == 1


async def test_a_coroutine_from_retry_if_is_awaited_or_refused(connect, peer):
    server, client = peer(), connect(hooks={"retry_if": lambda _: asyncio.sleep(0, False)})
    with nullcontext() if connect.is_async else pytest.raises(ConfigError, match="cannot await"):
        await client("GET", server.url)
    assert len(server.seen) == 1


async def test_a_hook_that_is_an_empty_container_is_still_called(connect, peer):
    class Records(list):
        __call__ = list.append

    await connect(hooks={"on_attempt": (seen := Records())})("GET", peer().url)
    assert len(seen) == 1
