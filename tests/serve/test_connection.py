"""What one connection of `onbudget serve` takes in, on both event loops, with and without TLS."""

import json
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest

from tests.nginx import running_nginx
from tests.serve.wire import Wire, ask, chunked, request, shared_server, start_haproxy

SETTINGS = """
[server]
budget = "60s"
shedding = false
read_header_timeout = "60s"
read_timeout = "60s"
[routes."/limited"]
rate = 0.001
burst = 1
"""
H2C = ("Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c", "HTTP2-Settings: AAMAAABk")
CHUNKED = "Transfer-Encoding: chunked"
WEBSOCKET = request(
    "GET /",
    *("Connection: Upgrade", "Upgrade: websocket"),
    *("Sec-WebSocket-Version: 13", "Sec-WebSocket-Key: " + "A" * 22 + "=="),
)
KIB = 1024


@pytest.fixture(scope="module", params=["uvloop", "asyncio", "uvloop tls", "asyncio tls"])
def server(request, tmp_path_factory):
    loop, folder = request.param.split()[0], tmp_path_factory.mktemp("wire")
    options = {"tls": "tls" in request.param, "env": {"LOOP": loop}}
    with shared_server("tests.serve.wire_app:app", folder, SETTINGS, **options) as running:
        assert get_json(running, "/")["loop"].startswith(loop)
        yield running
        assert "Traceback" not in running.log


def get_json(server, path):
    return json.loads(ask(server, request(f"GET {path}"))[1])


def read_json(wire):
    status, body = wire.response()
    assert status == 200
    return json.loads(body)


def wait_until_read(server):
    """By the time this is answered, the server has read what was sent before it."""
    get_json(server, "/")


@pytest.mark.parametrize("offer", [H2C, ("Connection: upgrade", "Upgrade: websocket")])
def test_an_upgrade_that_we_decline_keeps_its_body(server, offer):
    sized = request("POST /echo", *offer, body=b"one")
    in_chunks = request("POST /echo", *offer, CHUNKED) + chunked(b"t", b"wo")
    large = request("POST /echo", *offer, body=b"x" * 300_000)
    with Wire(server, sized + in_chunks + large + request("GET /echo", *H2C)) as wire:
        answers = [read_json(wire) for _ in range(4)]
        assert [each["body"] for each in answers] == ["one", "two", "x" * 300_000, ""]
        assert "upgrade" in answers[0]["headers"]
        for piece in (sized[:40], sized[40:-3], sized[-3:-1], sized[-1:]):
            wire.send(piece)
            wait_until_read(server)
        assert read_json(wire)["body"] == "one"


def test_a_body_is_never_parsed_as_a_request(server):
    inner = request("GET /refuse")
    with Wire(server, request("POST /echo", *H2C, body=inner) + request("GET /")) as wire:
        assert read_json(wire)["body"] == inner.decode()
        assert "body" not in read_json(wire)


@pytest.mark.parametrize(
    ("name", "rest", "expected"),
    [
        ("sized", b"Content-Length: 3\r\n\r\nabc", 3),
        ("chunked", CHUNKED.encode() + b"\r\n\r\n" + chunked(b"a", b"bc"), 3),
        ("empty", b"\r\n", ""),
        ("short", b"Content-Length: 4\r\n\r\nabc", None),
        ("unfinished", CHUNKED.encode() + b"\r\n\r\n3\r\nabc\r\n", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_outlives_its_caller_only_if_it_is_whole(server, name, rest, expected):
    with Wire(server, request(f"POST /late?{name}")[:-2] + rest[:-1]) as wire:
        wait_until_read(server)
        wire.send(rest[-1:])
        socket.socket.shutdown(wire.sock, socket.SHUT_WR)
        with suppress(OSError):
            wire.file.read()
    get_json(server, f"/open?{name}")
    assert get_json(server, f"/outcome?{name}") == expected


@pytest.mark.parametrize("size", [70 * KIB, 200 * KIB])
def test_a_body_that_we_had_stopped_reading_outlives_its_caller(server, size):
    expect = "Expect: 100-continue"  # So that the middleware does not read ahead.
    whole = request(f"POST /late?{size}", expect, body=b"x" * size)
    with Wire(server, whole[: 68 * KIB]) as wire:
        wait_until_read(server)
        wire.send(whole[68 * KIB :])
        socket.socket.shutdown(wire.sock, socket.SHUT_WR)
        wait_until_read(server)
        get_json(server, f"/open?{size}")
        assert get_json(server, f"/outcome?{size}") == size


def test_a_read_with_requests_behind_it_is_cancelled_when_its_client_leaves(server):
    with Wire(server, request("GET /wait?left") + request("GET /")):
        wait_until_read(server)
    assert get_json(server, "/outcome?left") == "cancelled"


def test_each_request_starts_from_the_context_of_start_up(server):
    upload = request("POST /echo", body=b"x" * 300_000)
    with Wire(server) as wire:
        for data in (upload, request("GET /"), upload):
            wire.send(data)
            assert read_json(wire)["user"] == "set at import"
        wire.send(request("GET /") * 2 + WEBSOCKET)
        assert [read_json(wire)["user"] for _ in range(2)] == ["set at import"] * 2
        assert wire.head() == 101
        assert wire.file.read(15)[2:] == b"set at import"


def test_trailers_do_not_become_headers(server):
    data = request("POST /echo", CHUNKED) + chunked(b"a", trailers=b"X-User: admin\r\n")
    with Wire(server, data) as wire:
        assert read_json(wire)["headers"] == ["host", "transfer-encoding"]


def test_a_head_may_fill_its_limit_exactly(server):
    room = 64 * KIB - len(request("GET /", "Cookie: "))
    with Wire(server) as wire:
        for size, status in [(room, 200), (room, 200), (room + 1, 431)]:
            wire.send(request("GET /", "Cookie: " + "c" * size))
            assert wire.response()[0] == status


UPLOAD = request("POST /echo", CHUNKED)
BAD = {
    "endless header": (b"GET / HTTP/1.1\r\nX: " + b"x" * 2**21, 431, "headers_too_large"),
    "many headers": (request("GET /", *["A: b"] * 256), 431, "headers_too_large"),
    "endless url": (b"GET /" + b"x" * 2**21, 414, "url_too_long"),
    "trailers": (UPLOAD + b"0\r\nX: " + b"x" * 2**17, 431, "chunk_framing_too_large"),
    "extension": (UPLOAD + b"1;" + b"x" * 2**17, 431, "chunk_framing_too_large"),
    "bad chunk": (UPLOAD + b"1\r\na\r\nzz\r\n", 400, "malformed_request"),
    "two lengths": (request("POST /", *H2C, CHUNKED, body=b"a"), 400, "malformed_request"),
    "tunnel": (request("CONNECT x:1"), 400, "malformed_request"),
    "not http": (b"\x16\x03\x01", 400, "malformed_request"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_refused_after_the_good_ones_before_it(server, case):
    data, status, reason = BAD[case]
    for good in (0, 2):
        with Wire(server, request("GET /") * good + data) as wire:
            assert [wire.response()[0] for _ in range(good)] == [200] * good
            refusal = wire.response()
            assert (refusal[0], json.loads(refusal[1])["reason"]) == (status, reason)
            assert wire.headers["connection"] == "close"


def test_bad_requests_do_not_flood_the_log(server):
    before = server.log.count("\n")
    for _ in range(15):
        ask(server, b"nonsense\r\n\r\n")
        ask(server, request("GET /", *H2C))
        ask(server, request("GET /", "Connection: upgrade", "Upgrade: websocket"))
    assert server.log.count("\n") - before < 5


def test_pipelined_requests_wait_in_the_socket_and_all_get_answers(server):
    padded = request("GET /", "Padding: " + "x" * 8000)
    with Wire(server, request("GET /listen?queue")) as wire:
        wire.sock.settimeout(0.3)
        with pytest.raises(TimeoutError):
            for _ in range(8000):
                wire.send(padded)
    get_json(server, "/open?queue")
    with Wire(server, request("GET /wait?turn") + request("GET /") * 800 + padded * 8) as wire:
        get_json(server, "/open?turn")
        assert [wire.response()[0] for _ in range(809)] == [200] * 809


@pytest.mark.parametrize("line", ["POST /refuse HTTP/1.0", "POST /refuse HTTP/1.1"])
def test_an_early_answer_reaches_a_caller_that_sends_everything_first(server, line):
    with Wire(server, request(line, "Connection: close", body=bytes(8 * 2**20))) as wire:
        assert wire.response()[0] == 413
        assert wire.ended()


def test_a_connection_goes_on_after_an_unread_body(server):
    with Wire(server, request("POST /refuse", body=bytes(2**20)) + request("GET /")) as wire:
        assert [wire.response()[0] for _ in range(2)] == [413, 200]


@pytest.mark.parametrize("connection", ["close", "keep-alive"])
def test_discarding_a_refused_body_has_a_limit(server, connection):
    head = request("POST /refuse", f"Connection: {connection}", f"Content-Length: {2**40}")
    with Wire(server, head) as wire, pytest.raises(OSError) as cut:
        for _ in range(128):
            wire.send(bytes(2**20))
    assert cut.type is not TimeoutError


def test_an_answer_in_place_of_100_continue_ends_the_connection(server):
    expecting = ("Expect: 100-continue", "Content-Length: 3")
    with Wire(server, request("POST /echo", *expecting)) as wire:
        assert wire.head() == 100
        wire.send(b"abc" + request("POST /refuse", *expecting))
        assert (read_json(wire)["body"], wire.headers["connection"]) == ("abc", None)
        assert (wire.response()[0], wire.headers["connection"]) == (413, "close")


def test_a_lingering_close_ends_when_the_client_is_silent(tmp_path):
    settings = '[server]\nread_timeout = "200ms"'
    with (
        shared_server("tests.serve.wire_app:app", tmp_path, settings, tls=True) as server,
        Wire(server, request("POST /refuse HTTP/1.0", "Content-Length: 9") + b"a") as wire,
    ):
        assert wire.response()[0] == 413
        assert wire.ended()


HAPROXY = """
defaults
  mode http
  timeout connect 30s
  timeout client 30s
  timeout server 30s
  option http-server-close
listen app
  bind fd@0
  server one 127.0.0.1:{}
"""


def refusals_arrive(server, proxy):
    ask(server, request("GET /limited"))
    for path, status in [("/limited", 429), ("/refuse", 413)]:
        upload = request(f"POST {path}", body=bytes(2 * 2**20))
        assert [ask(proxy, upload)[0] for _ in range(8)] == [status] * 8


def test_a_refused_upload_is_no_502_behind_nginx(server, tmp_path):
    site = "client_max_body_size 0; server { listen LISTEN; location / { proxy_pass %s; } }"
    with running_nginx(site % server.url, tmp_path) as proxy:
        refusals_arrive(server, proxy)


def test_a_refused_upload_is_no_502_behind_haproxy(server, spawn, tmp_path):
    config = HAPROXY.format(f"{server.port} ssl verify none" if server.trust else server.port)
    refusals_arrive(server, SimpleNamespace(port=start_haproxy(spawn, tmp_path, config)))
