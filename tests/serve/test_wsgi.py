"""A WSGI app under `onbudget serve`: what it is given, and that slow callers hold no thread."""

import asyncio
import hashlib
import json
import random
import socket
import threading
from contextlib import ExitStack

import pytest

import onbudget
from onbudget.serve.wsgi import buffers as wsgi_buffers
from onbudget.serve.wsgi.bridge import Bridge
from tests.conftest import eventually
from tests.middleware.asgi import Caller
from tests.serve.wire import Wire, ask, chunked, request, shared_server
from tests.serve.wsgi_app import piece

SETTINGS = """
[server]
budget = "60s"
overrun = "0s"
shedding = false
read_timeout = "60s"
write_timeout = "60s"
"""
CHUNKED = "Transfer-Encoding: chunked"
MIB = 2**20


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, env = tmp_path_factory.mktemp("wsgi"), {"SCRIPT_NAME": "/shop"}
    with shared_server("tests.serve.wsgi_app:app", folder, SETTINGS, env=env) as running:
        yield running


def environ(server, *headers, path="/environ"):
    return json.loads(ask(server, request(f"GET {path}", *headers))[1])


def digest(body):
    return 200, hashlib.sha256(body).hexdigest().encode()


def test_no_header_can_imitate_another_variable(server):
    forged = ("X_User: admin", "Content_Length: 5", "Script_Name: /x", "Proxy: http://x")
    seen = environ(server, "X-User: ann", *forged, "Cookie: a=1", "Cookie: b=2")
    assert {key: value for key, value in seen.items() if key.startswith(("HTTP_", "CONT"))} == {
        "HTTP_HOST": "x",
        "HTTP_X_USER": "ann",
        "HTTP_COOKIE": "a=1; b=2",
    }


def test_a_thread_keeps_no_context_from_an_earlier_request(server):
    assert {environ(server)["user"] for _ in range(5)} == {"set at import"}


def test_script_name_is_taken_off_the_path(server):
    for path in ("/shop/environ", "/environ"):
        seen = environ(server, path=path)
        assert (seen["SCRIPT_NAME"], seen["PATH_INFO"]) == ("/shop", "/environ")
    assert ask(server, request("GET /shopenviron"))[0] == 404


def test_slow_uploads_hold_no_thread(server):
    body = random.Random(0).randbytes(12 * MIB)  # Four of them do not fit in memory.
    uploads = [request("POST /digest", body=body), request("POST /digest", CHUNKED) + chunked(body)]
    with ExitStack() as stack:
        slow = [(stack.enter_context(Wire(server, data[:-9])), data[-9:]) for data in uploads * 2]
        assert environ(server)
        for wire, rest in slow:
            wire.send(rest)
            assert wire.response() == digest(body)


def test_uploads_too_large_to_read_ahead_leave_threads_for_others(server):
    head = request("POST /large", f"Content-Length: {65 * MIB}", "Expect: 100-continue")
    with Wire(server, head) as first:
        assert first.head() == 100
        with Wire(server, head), Wire(server, head):
            assert environ(server) and environ(server)
        first.send(bytes(65 * MIB))
        assert first.response() == (200, b"%d" % (65 * MIB))
    upload = request("POST /large", CHUNKED) + chunked(bytes(65 * MIB))
    assert ask(server, upload) == (200, b"%d" % (65 * MIB))


def test_the_apps_own_limit_refuses_a_body_before_it_is_sent(server):
    head = request("POST /digest", f"Content-Length: {51 * MIB}", "Expect: 100-continue")
    assert ask(server, head)[0] == 413
    assert ask(server, request("POST /digest", CHUNKED) + chunked(bytes(51 * MIB)))[0] == 413


def test_a_chunked_body_is_given_a_length(server):
    with Wire(server, request("POST /environ", CHUNKED, "Expect: 100-continue")) as wire:
        assert wire.head() == 100
        wire.send(chunked(b"a", b"bc"))
        seen = json.loads(wire.response()[1])
    assert (seen["CONTENT_LENGTH"], seen.get("HTTP_TRANSFER_ENCODING")) == ("3", None)


def test_slow_readers_hold_no_thread(server):
    with ExitStack() as stack:
        slow = [stack.enter_context(Wire(server, request("GET /download/1500"))) for _ in range(4)]
        assert [wire.head() for wire in slow] == [200] * 4
        assert environ(server)
        whole = b"".join(map(piece, range(1500)))
        assert [wire.body() == whole for wire in slow] == [True] * 4


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("read", request("GET /endless/read")),
        ("write", request("POST /endless/write", body=b"unread")),
        ("upload", request("POST /endless/upload", f"Content-Length: {2**30}") + b"a"),
    ],
    ids=["read", "write", "upload"],
)
def test_an_endless_stream_stops_when_its_caller_leaves(server, name, data):
    with Wire(server, data) as wire:
        assert wire.head() == 200
        assert len(wire.file.read(3 * MIB)) == 3 * MIB
    eventually(lambda: name in environ(server)["closed"])


def test_the_rest_of_the_wsgi_protocol(server):
    assert ask(server, request("POST /plain", body=b"a\nb\nc")) == (200, b"written a\n|b\nc")
    assert ask(server, request("GET /plain/changed")) == (418, b"second thoughts")
    with Wire(server, request("GET /plain/broken")) as wire:
        assert wire.head() == 200
        assert wire.file.read() == b"8\r\nwritten \r\n"  # With no last chunk.


@pytest.mark.parametrize("path", ["/late?fails", "/late?text", "/stop"])
def test_an_error_before_the_first_chunk_gives_500(server, path):
    assert ask(server, request(f"GET {path}"))[0] == 500


def test_a_generator_may_replace_its_head_until_its_first_chunk(server):
    assert ask(server, request("GET /late")) == (500, b"error page")


def test_the_environ_has_the_path_as_it_was_sent(server):
    path = "/shop/any/caf%E9/%C3%A9%2Fb?q=%20"
    seen = environ(server, path=path)
    assert seen["PATH_INFO"] == "/any/caf\xe9/\xc3\xa9/b"
    assert (seen["RAW_URI"], seen["SERVER_SOFTWARE"]) == (path, "onbudget")
    assert environ(server, path="/any/%C3%A9")["PATH_INFO"] == "/any/\xc3\xa9"


def test_the_file_wrapper_seeks_and_closes(server):
    assert ask(server, request("GET /file", "Range: bytes=4-6")) == (206, b"456")
    eventually(lambda: "file" in environ(server)["closed"])


def test_a_body_is_made_to_fit_its_head(server):
    with Wire(server) as wire:
        for status in (204, 304, 200, 200):
            wire.send(request(f"GET /framed?{status}"))
            assert wire.head() == status
            assert wire.headers["transfer-encoding"] is None
            assert "never" not in wire.headers.get_all("date")
            assert status != 200 or wire.body() == b"aba"


def test_an_http_1_0_caller_gets_no_chunks(server):
    with Wire(server, request("POST /plain HTTP/1.0", "Expect: 100-continue", body=b"a")) as wire:
        assert (wire.head(), wire.headers["transfer-encoding"]) == (200, None)
        assert wire.file.read() == b"written a|"
    assert ask(server, request("GET /download/1 HTTP/1.0")) == (200, piece(0))


def test_an_http_1_0_caller_can_tell_that_a_response_broke_off(server):
    data = request("GET /plain/broken HTTP/1.0")
    with Wire(server, data) as wire, pytest.raises(ConnectionResetError):
        wire.file.read()


def test_a_body_that_was_cut_short_does_not_reach_the_app(server):
    with Wire(server, request("POST /endless/cut", "Content-Length: 9") + b"abc") as wire:
        wire.sock.shutdown(socket.SHUT_WR)
        assert wire.ended()
    assert "cut" not in environ(server)["closed"]


def echo(environ, start_response):
    start_response("200 OK", [("Budget-Left", str(onbudget.remaining()))])
    return iter(lambda: environ["wsgi.input"].read(1), b"")


def upload(app, *chunks):
    return Caller(app, "POST", headers={"Transfer-Encoding": "chunked"}, body=chunks)


async def test_the_wait_for_a_body_is_not_taken_from_the_budget():
    app = onbudget.Middleware(Bridge(echo), budget=0.5, idempotency=False)
    caller = await upload(app, (0, b"a"), (0.6, b"b"))
    assert (caller.status, caller.body) == (200, b"ab")
    assert float(caller.headers["budget-left"]) > 0


async def test_the_wait_behind_a_large_upload_is_not_taken_from_the_budget(monkeypatch):
    monkeypatch.setattr(wsgi_buffers, "MAX_BODY", 0)
    app = onbudget.Middleware(Bridge(echo, 4), budget=0.5, idempotency=False, shedding=False)
    callers = await asyncio.gather(*[upload(app, (0, b"a"), (wait, b"b")) for wait in (0.7, 0.01)])
    assert [(caller.status, caller.body) for caller in callers] == [(200, b"ab")] * 2


@pytest.mark.parametrize(("kind", "budget"), [("event-stream; charset=utf-8", None), ("csv", 1)])
async def test_a_stream_that_is_slow_to_begin_starts_without_its_first_chunk(kind, budget):
    release = threading.Event()

    def events(environ, start_response):
        start_response("200 OK", [("Content-Type", f"text/{kind}")])
        release.wait(30)
        yield b"data: 1\n\n"

    caller = Caller(onbudget.Middleware(Bridge(events), budget=budget, idempotency=False))
    try:
        await asyncio.to_thread(eventually, lambda: caller.status == 200)
    finally:
        release.set()
    assert (await caller).body == b"data: 1\n\n"


async def test_endless_empty_chunks_stop_when_the_budget_ends():
    release = threading.Event()

    def silent(environ, start_response):
        start_response("200 OK", [])
        while not release.wait(0.05):
            yield b""

    caller = Caller(onbudget.Middleware(Bridge(silent), budget=0.1, idempotency=False))
    try:
        await asyncio.to_thread(eventually, lambda: caller.status)
        caller.leave()
        await asyncio.to_thread(eventually, caller.task.done)
    finally:
        release.set()


async def test_a_body_arrives_whole_when_the_buffers_are_full(monkeypatch):
    monkeypatch.setattr(wsgi_buffers, "MEMORY", 2)
    monkeypatch.setattr(wsgi_buffers, "DISK", 2)
    app = Bridge(echo)
    assert (await upload(app, *[(0, b"%02d" % n) for n in range(5)])).body == b"0001020304"
    assert app._buffers.free == 4
