import asyncio

import pytest

from onbudget.lab.load import RawClient
from tests.conftest import eventually
from tests.peer import closed_port, half_a_body, hang, reply, reset


@pytest.mark.parametrize(("keep_alive", "connections"), [(True, 1), (False, 3)])
async def test_connections_are_kept_or_not(peer, keep_alive, connections):
    server = peer(reply(429, b"later", Retry_After="1"))
    with RawClient(server.port, timeout=20, keep_alive=keep_alive) as client:
        for _ in range(3):
            answer = await client.send("POST", "/orders", b"{}", {"X-Order": "7"})
            assert (answer.status, answer.body) == (429, b"later")
            assert answer.headers[b"retry-after"] == b"1"
    assert {(seen.body, seen.headers["X-Order"]) for seen in server.seen} == {(b"{}", "7")}
    assert len({seen.port for seen in server.seen}) == connections


async def test_a_timeout_closes_the_connection(peer):
    server = peer(hang)
    with RawClient(server.port, timeout=0.3) as client, pytest.raises(TimeoutError):
        await client.send("GET", "/")
    await asyncio.to_thread(eventually, lambda: server.seen and server.seen[0].hung_up)


@pytest.mark.parametrize("step", [reset, half_a_body(reset)])
async def test_a_broken_connection_is_an_error_and_nothing_is_sent_again(peer, step):
    server = peer(step, reply())
    with RawClient(server.port, timeout=20) as client:
        with pytest.raises(ConnectionResetError):
            await client.send("GET", "/")
        assert len(server.seen) == 1
        assert (await client.send("GET", "/")).status == 200


async def test_a_refused_connection_is_an_error():
    with pytest.raises(ConnectionRefusedError):
        await RawClient(closed_port(), timeout=20).send("GET", "/")
