"""`max_keyed_memory` bounds what is held, and no request is lost to it."""

import asyncio
import tempfile
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import Request
from starlette.responses import Response

from onbudget.middleware.idempotency.spool import Spool, Spools
from tests.middleware.calls import Handler, call

MIB = 2**20


async def echo(scope, receive, send):
    await Response(await Request(scope, receive).body())(scope, receive, send)


@pytest.fixture
def no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))


def upload(mib):
    return (bytes([n]) * (MIB // 4) for n in range(4 * mib))


@pytest.mark.parametrize(("limit", "reads"), [(2 * MIB, False), (100 * MIB, True)])
async def test_memory_holds_neither_what_is_past_the_limit_nor_what_was_read(guard, limit, reads):
    handler = Handler()

    async def app(scope, receive, send):
        while reads and (await receive())["more_body"]:
            pass
        await handler(scope, receive, send)

    app = guard(app, max_keyed_memory=limit)
    tracemalloc.start()
    try:
        held = [await handler.hold(call(app, key=str(n), body=upload(4))) for n in range(5)]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    handler.gate.set()
    assert {answer.status for answer in await asyncio.gather(*held)} == {201}
    assert peak < 6 * MIB


@pytest.mark.parametrize("limit", [1, MIB // 2])
async def test_bodies_past_the_limit_are_run_compared_and_replayed_whole(guard, limit):
    app, body = guard(echo, max_keyed_memory=limit), b"".join(upload(1))
    assert (await call(app, key="k", body=upload(1))).body == body
    repeat = await call(app, key="k", body=body)
    assert (repeat.replayed, repeat.body == body) == (True, True)
    assert (await call(app, key="k", body=body + b"!")).status == 422


async def test_with_no_disk_either_a_request_is_refused_and_its_key_unused(guard, no_disk):
    app = guard(handler := Handler(body=b"x" * 101), max_keyed_memory=100)
    first = await handler.hold(call(app, key="first", body=b"x" * 60))
    assert (await call(app, key="k", body=b"x" * 60)).problem == (503, "no_room_for_body")
    handler.gate.set()
    await first
    assert (await call(app, key="k", body=b"x" * 60)).body == handler.body
    assert (await call(app, key="k", body=b"x" * 60)).problem == (410, "response_not_kept")


async def test_every_way_to_end_gives_the_memory_back(guard, no_disk):
    app = guard(handler := Handler(), max_keyed_memory=100, max_keyed_request=100)
    part = b"x" * 50
    cancelled = await handler.hold(call(app, key="cancelled", body=part))
    cancelled.cancel()
    await asyncio.wait([cancelled])
    handler.gate.set()
    bodies = [part, part, part + b"!", [part] * 3, [part, {"type": "http.disconnect"}]]
    statuses = [(await call(app, key="k", body=body)).status for body in bodies]
    assert statuses == [201, 201, 422, 413, 499]
    assert (await call(app, key="all of it", body=part * 2)).status == 201


@given(st.integers(0, 20), st.lists(st.tuples(st.integers(0, 2), st.binary(max_size=8))))
def test_spools_give_back_what_they_were_given(limit, writes):
    async def check():
        shared = Spools(limit)
        spools = [Spool(shared) for _ in range(3)]
        for index, chunk in writes:
            await spools[index].append(chunk)
            assert shared.free >= 0
        for index, spool in enumerate(spools):
            whole, taken = await spool.with_whole(bytes), b""
            while not spool.drained:
                taken += await spool.take()
            assert whole == taken == b"".join(chunk for i, chunk in writes if i == index)
            spool.close()
        assert shared.free == limit

    asyncio.run(check())
