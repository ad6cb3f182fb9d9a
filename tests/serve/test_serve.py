"""`onbudget serve`, as a real process on real sockets."""

import asyncio
import os
import re
import signal
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx2
import pytest
import trustme
from websockets.sync.client import connect

from tests.conftest import eventually
from tests.serve.wire import start_haproxy

APP = "tests.serve.app:bare"


def get(url, **options):
    return httpx2.get(url, timeout=30, verify=False, **options)


def dial(server, data=b"", buffer=None):
    sock = socket.socket()
    if buffer:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
    sock.settimeout(20)
    sock.connect(("127.0.0.1", server.port))
    sock.sendall(data)
    return sock


def until_closed(sock, pause=0):
    received = bytearray()
    with sock, suppress(ConnectionResetError):
        while chunk := sock.recv(32768):
            received += chunk
            time.sleep(pause)
    return bytes(received)


def dripping_is_cut(sock):
    with sock, suppress(ConnectionError):
        for _ in range(200):
            sock.sendall(b"x")
            time.sleep(0.1)
        return False
    return True


def post(length, path=b"/upload"):
    return b"POST %b HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (
        path,
        length,
    )


def test_timeouts_on_real_sockets(serve):
    """test_protocol.py has the exact times. These cases need the kernel's buffers or uvicorn."""
    limits = '[server]\nread_header_timeout = "60s"\nwrite_timeout = "1s"\nidle_timeout = "1s"'
    server = serve(APP, toml=limits)
    hello = b"GET /sleep HTTP/1.1\r\nHost: x\r\n\r\n"
    download = b"GET /download?bytes=%d HTTP/1.1\r\nHost: x\r\nConnection: close\r\n\r\n"

    def websocket():
        with connect(server.url.replace("http", "ws") + "/echo") as connection:
            time.sleep(2.5)
            connection.send("still here")
            return connection.recv() == "still here None"

    cases = {
        "idle": lambda: until_closed(dial(server, hello)).count(b"HTTP/1.1") == 1,
        "never reads": lambda: dripping_is_cut(dial(server, download % 2**24, buffer=4096)),
        "slow download": lambda: (
            len(until_closed(dial(server, download % 2**21, 32768), 0.04)) > 2**21
        ),
        "websocket": websocket,
    }
    with ThreadPoolExecutor(len(cases)) as threads:
        outcomes = dict(zip(cases, threads.map(lambda case: case(), cases.values()), strict=True))
    assert outcomes == dict.fromkeys(cases, True)


def test_tls_with_a_stalled_handshake_and_a_slow_download(serve, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    authority.configure_trust(trust := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    limits = '[server]\nread_header_timeout = "1s"\nwrite_timeout = "1s"'
    server = serve(APP, "--ssl-certfile", "pem", toml=limits)
    assert httpx2.get(server.url + "/sleep", verify=trust).status_code == 200
    assert until_closed(dial(server)) == b""
    slow = trust.wrap_socket(dial(server, buffer=32768), server_hostname="127.0.0.1")
    slow.sendall(b"GET /download?bytes=2000000 HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert len(until_closed(slow, pause=0.02)) > 2_000_000


def test_a_fan_out_is_cancelled_all_the_way_down(serve):
    downstream = serve(APP, wait=False)
    front = serve(APP, env={"ONBUDGET_BUDGET": "30s"})
    path = f"/fan_out?to={downstream.ready().url}/sleep?s=60"
    with dial(front, f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()):
        eventually(lambda: downstream.log.count("started") == 3)
    eventually(lambda: downstream.log.count("cancelled") == 3)

    assert get(front.url + path, headers={"Request-Timeout-Ms": "1000"}).status_code == 504
    eventually(lambda: downstream.log.count("cancelled") == 6)
    assert "Traceback" not in front.log + downstream.log


def test_an_app_with_the_middleware_keeps_its_own_settings(serve):
    server = serve(
        "tests.serve.app:guarded", toml="[server]\nbudget = '1s'\nrate = 0.001\nburst = 1"
    )
    assert [get(server.url + "/sleep").json()["left"] > 40 for _ in range(3)] == [True] * 3


DRAINING = """
[server]
budget = "1m"
read_timeout = "1m"
shutdown_grace = "1m"
drain_delay = "5m"
"""


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_drains_and_requests_in_flight_finish(serve, workers):
    server = serve(APP, toml=DRAINING, workers=workers)
    assert get(server.url + "/readyz").status_code == 200
    in_flight = dial(server, post(1).replace(b"\r\n\r\n", b"\r\nExpect: 100-continue\r\n\r\n"))
    assert b" 100 " in in_flight.recv(99)
    server.signal()
    eventually(lambda: server.log.count("Stopping") == workers)
    assert get(server.url + "/readyz").status_code == 503
    assert get(server.url + "/livez").status_code == 200
    assert get(server.url + "/sleep").headers["connection"] == "close"
    server.signal(signal.SIGINT)  # This ends the delay.

    def is_refused():
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", server.port)) != 0

    eventually(is_refused)
    in_flight.sendall(b"x")
    assert until_closed(in_flight).startswith(b"HTTP/1.1 200")
    assert server.wait() == 0
    assert re.findall("app: (.*)", server.log)[-1] == "lifespan shutdown"
    assert server.log.count("lifespan shutdown") == workers


def test_neither_a_stream_nor_a_thread_holds_shutdown_past_the_grace(serve):
    server = serve(APP, toml='[server]\nshutdown_grace = "300ms"')
    with (
        dial(server, b"GET /endless HTTP/1.1\r\n\r\n") as stream,
        dial(server, post(0, b"/block?s=99")),
    ):
        assert stream.recv(1)
        eventually(lambda: "started" in server.log)
        server.signal(signal.SIGINT)
        assert server.wait() == 0
    assert "lifespan shutdown" in server.log


def test_a_dead_worker_is_replaced_and_ctrl_c_is_one_signal(serve):
    server = serve(APP, workers=2)
    os.kill(get(server.url + "/sleep").json()["pid"], signal.SIGKILL)
    server.ready(workers=3)
    os.killpg(server.process.pid, signal.SIGINT)
    assert server.wait() == 0
    assert server.log.count("lifespan shutdown") == 2


@pytest.mark.parametrize(
    ("arguments", "toml", "cause"),
    [
        ([APP], "[server]\nbudget = 800", "onbudget.toml: [server] budget = 800 has no unit"),
        (["nowhere:app"], "", "MODULE:APP"),
        ([APP, "--factory"], "", "--factory needs a function with no arguments"),
        (["tests.serve.app:misconfigured"], "", "Did you mean 'budget'"),
        ([APP, "--ssl-certfile", "missing.pem"], "", "missing.pem"),
    ],
)
def test_a_bad_start_names_its_cause(serve, arguments, toml, cause):
    server = serve(*arguments, toml=toml, wait=False)
    assert server.wait() == 2
    assert cause in server.log
    assert "Traceback" not in server.log


def test_a_bad_start_stops_all_workers_and_plain_uvicorn_too(serve, spawn):
    app = "tests.serve.app:misconfigured"
    workers = serve(app, workers=2, wait=False)
    plain = spawn([sys.executable, "-m", "uvicorn", app, "--port", "0"])
    assert workers.wait() == 2
    assert plain.wait() != 0


HAPROXY = """
defaults
  mode http
  retries 0
  timeout connect 5s
  timeout client 30s
  timeout server 30s
  timeout check 5s
listen orders
  bind fd@0
  option httpchk GET /readyz
  default-server check inter 100ms fall 1 rise 1
  server one 127.0.0.1:{0}
  server two 127.0.0.1:{1}
"""


async def test_a_rolling_restart_behind_haproxy_fails_no_request(serve, spawn, tmp_path):
    toml = '[server]\ndrain_delay = "1s"\nshedding = false'
    servers = [serve(APP, toml=toml) for _ in range(2)]
    front = start_haproxy(spawn, tmp_path, HAPROXY.format(*(each.port for each in servers)))
    served_by = set()

    async def order():
        reader, writer = await asyncio.open_connection("127.0.0.1", front)
        writer.write(post(0, b"/sleep?s=0.02"))
        answer = await reader.read()
        writer.close()
        served_by.update(re.findall(rb'"pid":(\d+)', answer))
        return answer[:12]

    def restart():
        for old in servers:
            eventually(lambda old=old: b"%d" % old.workers[0] in served_by)
            old.signal()
            assert old.wait() == 0
            new = serve(APP, port=old.port)
            eventually(lambda new=new: b"%d" % new.workers[0] in served_by)

    restarting, orders, start = (
        asyncio.create_task(asyncio.to_thread(restart)),
        [],
        time.monotonic(),
    )
    while not restarting.done() and len(orders) < 200 * 90:
        orders.append(asyncio.create_task(order()))
        await asyncio.sleep(start + len(orders) / 200 - time.monotonic())
    await restarting
    assert set(await asyncio.gather(*orders)) == {b"HTTP/1.1 200"}
    assert len(served_by) == 4
