"""Unchanged apps under `onbudget serve`, and the middleware under other servers."""

import asyncio
import socket
import sys

import httpx2
import pytest

from tests.conftest import eventually
from tests.peer import free_port

APPS = "tests.middleware.frameworks."


async def check_every_handler(server, url, kinds):
    """Each kind of handler sees its deadline, and gets the reads' and the writes' treatment."""

    async def one_kind(kind):
        async def ask(method, action, **options):
            return await client.request(method, f"/{kind}/{action}", **options)

        left, body = (await ask("POST", "echo", content=b"order")).text.split()
        assert (0 <= float(left) <= 0.6, body) == (True, "order")
        assert (await ask("GET", "broken")).status_code == 502
        assert (await ask("GET", "wrapped")).status_code == 502
        assert (await ask("GET", "busy")).status_code == 503
        assert (await ask("GET", "bug")).status_code == 500
        if kind == "async":
            assert (await ask("GET", "late")).status_code == 504
        key = {"Idempotency-Key": kind}
        slow = await asyncio.gather(ask("GET", "slow"), ask("POST", "slow", headers=key))
        assert [response.status_code for response in slow] == [504, 504]
        while (repeat := await ask("POST", "slow", headers=key)).status_code == 409:
            pass
        assert (repeat.is_success, repeat.headers["Idempotent-Replayed"]) == (True, "true")

    async with httpx2.AsyncClient(
        base_url=url, timeout=30, headers={"Connection": "close"}
    ) as client:
        await client.get("/sync/warm")
        await asyncio.gather(*map(one_kind, kinds))
    # Only the async read can be cancelled. The others keep running, and know that their time is up.
    eventually(lambda: server.log.count("finished with 0.0") == len(kinds) + 1)
    assert server.log.count("cancelled") == ("async" in kinds)


@pytest.mark.parametrize(
    ("app", "kinds"),
    [
        ("on_fastapi:app", ["sync", "async"]),
        ("on_django:app", ["sync", "async"]),
        ("on_litestar:app", ["sync", "async"]),
        ("on_django:wsgi", ["sync"]),
        ("on_flask:app", ["sync"]),
    ],
)
async def test_serve_runs_an_app_unchanged(serve, app, kinds):
    server = serve(APPS + app, toml='[server]\nbudget = "600ms"')
    await check_every_handler(server, server.url, kinds)
    server.signal()
    assert server.wait() == 0


def test_a_wsgi_app_gets_a_chunked_body_whole_or_not_at_all(serve):
    server = serve(APPS + "on_flask:app")
    assert httpx2.post(server.url + "/sync/echo", content=iter([b"a", b"b"])).text.endswith(" ab")
    with socket.create_connection(("127.0.0.1", server.port)) as sock:
        sock.sendall(
            b"POST /sync/slow HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"
        )
    server.signal()
    assert server.wait() == 0
    assert "finished" not in server.log


@pytest.mark.parametrize(
    "command",
    ["granian --interface asgi --port {}", "hypercorn --bind 127.0.0.1:{}", "uvicorn --port {}"],
)
async def test_the_middleware_under_another_server(spawn, command):
    port = free_port()
    server = spawn([sys.executable, "-m", *command.format(port).split(), APPS + "guarded:app"])

    def ready():
        try:
            return httpx2.get(f"http://127.0.0.1:{port}/readyz").is_success
        except httpx2.TransportError:
            return False

    eventually(ready, 60)
    await check_every_handler(server, f"http://127.0.0.1:{port}", ["sync", "async"])


def test_a_wsgi_stream_is_closed_when_its_caller_leaves(serve):
    server = serve(APPS + "on_flask:app")
    with httpx2.stream("GET", server.url + "/endless") as response:
        next(response.iter_raw())
    eventually(lambda: "stream closed" in server.log)
    assert "Traceback" not in server.log


def test_overrun_stops_a_keyed_django_view(serve):
    server = serve(APPS + "on_django:app", toml='[server]\nbudget = "200ms"\noverrun = "0s"')
    httpx2.get(server.url + "/sync/warm")
    response = httpx2.post(server.url + "/async/slow", headers={"Idempotency-Key": "k"})
    assert response.status_code == 504
    eventually(lambda: "cancelled" in server.log)
    assert "Traceback" not in server.log
