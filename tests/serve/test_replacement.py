"""Workers are replaced, the new one first, and no request fails."""

import os
import signal
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPSConnection

import pytest
import trustme

from tests.conftest import eventually
from tests.serve.lifecycle_client import APP, answer, ask, begin, connect, has_ended


@contextmanager
def traffic(server):
    """200 requests a second: reads, keyed writes and probes, on new and kept-alive connections."""
    done, statuses = threading.Event(), []

    def caller(number):
        connection, start = None, time.monotonic()
        for turn in range(25 * 90):
            if done.wait(start + turn / 25 - time.monotonic()):
                return
            if connection is None or connection.sock is None or number < 2:
                connection = connect(server)
            method, path = [("GET", "/about"), ("POST", "/about"), ("GET", "/readyz")][turn % 3]
            connection.request(method, path, headers={"Idempotency-Key": f"{number}-{turn}"})
            statuses.append(answer(connection)[0])

    with ThreadPoolExecutor(8) as threads:
        callers = [threads.submit(caller, number) for number in range(8)]
        try:
            eventually(lambda: len(statuses) >= 20)
            yield
        finally:
            done.set()
    assert [each.exception() for each in callers] == [None] * 8
    assert set(statuses) == {200}


@pytest.mark.parametrize("workers", [1, 2])
def test_sighup_changes_a_limit_and_no_request_fails(serve, tmp_path, workers):
    toml = '[server]\nshedding = false\nbudget = "1m"\nshutdown_grace = "0s"\n'
    server = serve(APP, toml=toml, workers=workers)
    idle = begin(server, "/about")
    old = server.workers
    assert answer(idle)[1]["pid"] in old
    write = begin(server, "/about?until=go", "POST", **{"Idempotency-Key": "slow"})
    server.says("app: waiting")
    limit = '[routes."GET /limited"]\nrate = 0.001\nburst = 1'
    (tmp_path / "onbudget.toml").write_text(toml + limit)
    with traffic(server):
        os.killpg(server.process.pid, signal.SIGHUP)
        server.says("Replaced by", workers)
        (tmp_path / "go").touch()
        status, first = answer(write)
        eventually(lambda: all(map(has_ended, old)))
    assert status == 200 and first["pid"] in old
    assert ask(server, "/about?until=go", "POST", **{"Idempotency-Key": "slow"}) == (200, first)
    assert [ask(server, "/limited")[0] for _ in range(3)] == [404, 429, 429]
    idle.request("GET", "/about")
    assert answer(idle)[1]["pid"] in server.workers[workers:]
    assert len(server.workers) == 2 * workers


def test_a_moved_connection_may_stay_idle_and_one_with_a_stream_moves_later(serve, tmp_path):
    server = serve(APP, toml='[server]\nread_header_timeout = "500ms"')
    stream = begin(server, "/chunks?until=go")
    response = stream.getresponse()
    server.signal(signal.SIGHUP)
    server.says("Replaced by")
    (tmp_path / "go").touch()
    assert response.read() == b"first"
    eventually(lambda: has_ended(server.workers[0]))
    assert connect(server).sock.recv(1) == b""  # By now, read_header_timeout has passed.
    stream.request("GET", "/about")
    assert answer(stream)[1]["pid"] == server.workers[1]


def test_an_old_worker_finishes_a_download_and_closes_an_event_stream(serve, tmp_path):
    server = serve(APP, toml='[server]\nshutdown_grace = "0s"')
    download = begin(server, "/chunks?until=go").getresponse()
    events = begin(server, "/events?until=never").getresponse()
    server.signal(signal.SIGHUP)
    server.says("Replaced by")
    time.sleep(0.3)
    (tmp_path / "go").touch()
    assert download.read() == b"first"
    eventually(lambda: has_ended(server.workers[0]))
    events.close()


def test_an_old_worker_keeps_an_idle_tls_connection_for_one_more_request(serve, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    authority.configure_trust(trust := ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    server = serve(APP, "--ssl-certfile", "pem", toml='[server]\nshutdown_grace = "0s"')
    idle = HTTPSConnection("127.0.0.1", server.port, timeout=30, context=trust)
    idle.request("GET", "/about")
    answer(idle)
    server.signal(signal.SIGHUP)
    server.says("Replaced by")
    idle.request("GET", "/readyz")
    response = idle.getresponse()
    assert (response.status, response.headers["connection"]) == (200, "close")
    response.read()
    eventually(lambda: has_ended(server.workers[0]))


def test_a_bad_file_or_release_leaves_the_old_worker_serving(serve, tmp_path):
    server = serve(APP, toml="")
    (tmp_path / "onbudget.toml").write_text("[server]\nbudget = 800")
    server.signal(signal.SIGHUP)
    server.says("keep their old settings. onbudget.toml: [server] budget = 800 has no unit")

    (tmp_path / "onbudget.toml").write_text("")
    (tmp_path / "fail-import").touch()
    server.signal(signal.SIGHUP)
    server.says("The other workers go on serving. Trying again in 0.5 s.")
    assert "this release is broken" in server.log
    assert ask(server)[1]["pid"] == server.workers[0]
    (tmp_path / "fail-import").unlink()
    server.says("Replaced by")


def test_a_dead_worker_is_tried_again_with_backoff_and_with_settings_that_work(serve, tmp_path):
    server = serve(APP, workers=2, env={"FLY_MACHINE_ID": "1"}, toml='[server]\nstore = "embedded"')
    (tmp_path / "fail-start").touch()
    os.kill(server.workers[0], signal.SIGKILL)
    server.says("Trying again in 1 s")
    assert ask(server)[1]["pid"] == server.workers[1]
    (tmp_path / "onbudget.toml").write_text("")  # Only a worker finds that this lacks a store.
    (tmp_path / "fail-start").unlink()
    server.signal(signal.SIGHUP)
    server.says("store has no default")
    assert len(server.workers) == 3
    assert not any(map(has_ended, server.workers[1:]))


def test_a_limit_on_requests_replaces_workers_and_no_request_fails(serve):
    server = serve(APP, "--limit-max-requests", "50", toml="[server]\nshedding = false")
    with traffic(server):
        server.says("app: ended", 2)
    assert "it has served 50 requests" in server.log


def test_signals_add_remove_and_replace_single_workers(serve):
    server = serve(APP)
    server.signal(signal.SIGTTIN)
    oldest, second = server.ready(2).workers
    server.signal(signal.SIGTTOU)
    eventually(lambda: has_ended(oldest))
    os.kill(second, signal.SIGTERM)
    eventually(lambda: has_ended(second))
    assert ask(server)[1]["pid"] == server.workers[2]
    assert "Stopping" not in server.log


SHORT_LIMITS = """
[server]
budget = "300ms"
overrun = "50ms"
shutdown_grace = "100ms"
shedding = false
[routes."/about"]
budget = "1m"
[routes."GET /{any}"]
budget = "none"
"""
EXECUTOR_SIZE = min(32, os.cpu_count() + 4)
WSGI = "tests.serve.lifecycle:wsgi"


def still_serving(server):
    """Waits for longer than a worker takes to find that a pool is used up."""
    time.sleep(0.6)
    return "Replacing" not in server.log


@pytest.mark.parametrize(
    ("app", "path", "size", "pool"),
    [
        (WSGI, "/wsgi", 2, "WSGI threads"),
        (APP, "/in_anyio", 2, "threads for sync handlers"),
        (APP, "/in_executor", EXECUTOR_SIZE, "threads of asyncio's default executor"),
    ],
)
def test_a_worker_is_replaced_once_hung_threads_fill_a_pool(serve, tmp_path, app, path, size, pool):
    server = serve(app, "--threads", "2", toml=SHORT_LIMITS)

    def hang(count):
        writes = [begin(server, f"{path}?until=never", "POST") for _ in range(count)]
        assert [answer(write)[0] for write in writes] == [504] * count

    assert ask(server, f"{path}?until=.")[0] == 200
    hang(size - 1)
    server.says("in a thread", size)
    without_budget = begin(server, f"{path}?until=go")
    server.says("in a thread", size + 1)
    hang(size)  # These only wait for a thread.
    assert server.log.count("in a thread") == size + 1
    assert still_serving(server)
    (tmp_path / "go").touch()
    assert answer(without_budget)[0] == 200

    hang(1)
    server.says(f"all {size} {pool} hang")
    server.says("Replaced by")
    assert ask(server)[1]["pid"] == server.workers[1]


def test_an_old_worker_waits_for_a_slow_write_and_not_for_a_hung_read(serve, tmp_path):
    server = serve(WSGI, toml=SHORT_LIMITS)
    assert ask(server, "/a/read?until=never")[0] == 504
    assert ask(server, "/write?until=go", "POST")[0] == 504
    server.signal(signal.SIGHUP)
    server.says("Replaced by")
    time.sleep(0.5)
    assert "cancelling" not in server.log
    (tmp_path / "go").touch()
    server.says("thread finished")
    server.says("cancelling 1 requests")


def test_background_tasks_use_up_a_pool_once_other_work_waits(serve):
    server = serve(APP, "--threads", "1", toml=SHORT_LIMITS)
    assert ask(server, "/in_background?until=never", "POST")[0] == 200
    assert still_serving(server)
    assert ask(server, "/in_anyio?until=.", "POST")[0] == 504
    server.says("all 1 threads for sync handlers hang")


def test_a_wsgi_stream_uses_up_a_pool_only_when_it_hangs(serve, tmp_path):
    server = serve(WSGI, "--threads", "1", toml=SHORT_LIMITS)
    with begin(server, "/ticks").getresponse():
        assert ask(server, "/write", "POST")[0] == 504
        assert still_serving(server)
        (tmp_path / "hang").touch()
        server.says("all 1 WSGI threads hang")
