"""No ordinary signal loses a write, and every stop ends."""

import os
import pty
import signal
import subprocess
import sys

import pytest

from tests.conftest import eventually
from tests.serve.lifecycle_client import APP, answer, ask, begin, has_ended


def start_write(server):
    write = begin(server, "/about?until=go", "POST", **{"Idempotency-Key": "k"})
    server.says("app: waiting")
    return write


def test_a_write_outlasts_every_signal_except_a_second_sigint(serve, tmp_path):
    server = serve(APP, toml='[server]\ndrain_delay = "5m"')
    write = start_write(server)
    os.killpg(server.process.pid, signal.SIGTERM)
    server.says("Stopping")
    for name in ("TERM", "HUP", "USR1", "USR2", "WINCH", "TERM"):
        server.signal(signal.Signals[f"SIG{name}"])
        os.killpg(server.process.pid, signal.Signals[f"SIG{name}"])
        assert ask(server, "/readyz")[0] == 503
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):  # They end only the delay.
        os.killpg(server.process.pid, number)
    (tmp_path / "go").touch()
    assert answer(write)[0] == 200
    assert server.wait() == 0
    assert server.log.count("app: ended") == 1
    assert "Traceback" not in server.log and "Warning" not in server.log


def test_a_second_sigint_exits_at_once(serve):
    server = serve(APP, toml='[server]\nbudget = "5m"\nshutdown_grace = "5m"')
    write = start_write(server)
    server.signal(signal.SIGINT)
    server.says("Stopping")
    server.signal(signal.SIGINT)
    assert server.wait() == 128 + signal.SIGINT
    assert has_ended(server.workers[0])
    with pytest.raises(ConnectionError):
        answer(write)


def test_a_stop_ends_whatever_hangs(spawn, tmp_path):
    """They run side by side, since each has a limit to wait for."""
    servers = {}
    for stage in ("hang-end", "freeze-import", "block-import", "block-start", "hang-start"):
        (folder := tmp_path / stage).mkdir()
        (folder / stage).touch()
        grace = {"ONBUDGET_SHUTDOWN_GRACE": "0s" if stage == "hang-end" else "5m"}
        command = [sys.executable, "-m", "onbudget", "serve", APP, "--port=0"]
        servers[stage] = spawn(command, grace, folder)
    for stage, server in servers.items():
        server.says("Serving" if stage == "hang-end" else f"app: {stage}")
        server.signal()
    assert [server.wait() for server in servers.values()] == [0] * 5
    assert "app: start cancelled" in servers["hang-start"].log
    assert "lifespan has not ended" in servers["hang-end"].log
    assert "did not stop in time" in servers["freeze-import"].log


def test_a_killed_supervisor_leaves_no_worker(serve, tmp_path):
    server = serve(APP, toml='[server]\ndrain_delay = "5m"')
    write = start_write(server)
    server.signal(signal.SIGKILL)
    eventually(lambda: "Stopping" in server.log)
    (tmp_path / "go").touch()
    assert answer(write)[0] == 200
    eventually(lambda: has_ended(server.workers[0]))
    assert "app: ended" in server.log


def test_closing_the_terminal_stops_the_server(spawn):
    ours, theirs = pty.openpty()
    take_terminal = "import os, sys; os.close(os.open(os.ttyname(0), os.O_RDWR)); "
    program = take_terminal + "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    command = [sys.executable, "-c", program, "-m", "onbudget", "serve", APP, "--port=0"]
    server = spawn(command, stdin=theirs).ready()
    os.close(theirs)
    server.signal(signal.SIGHUP)  # While the terminal is there, it means what it always does.
    server.ready(2)
    os.close(ours)
    assert server.wait() == 0
    assert server.log.count("app: ended") == 2


def test_the_app_has_a_process_like_its_own(serve, tmp_path):
    (tmp_path / "handle-signals").touch()
    server = serve(APP, stdin=subprocess.PIPE)
    server.process.stdin.write(b"continue\n")
    server.process.stdin.close()
    assert ask(server, "/read_stdin") == (200, "continue\n")

    (tmp_path / "handle-signals").unlink()
    server.signal(signal.SIGUSR1)
    server.says("app: got SIGUSR1")
    server.signal(signal.SIGHUP)
    server.says("app: got SIGTERM")
    server.says("app: ended")
    assert ask(server, "/fork") == (200, [None, [-signal.SIGTERM, -signal.SIGHUP, -signal.SIGUSR1]])
    assert ask(server)[1]["pid"] == server.workers[1]
    assert "Replacing" not in server.log


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_event_streams_end_cleanly_and_a_streamed_write_ends_first(serve, tmp_path, number):
    server = serve(APP, toml='[server]\nshutdown_grace = "5m"')
    endless = begin(server, "/events?until=never").getresponse()
    write = begin(server, "/events?until=go", "POST").getresponse()
    server.signal(number)
    server.says("Stopping" if number == signal.SIGTERM else "Replaced by")
    with pytest.raises(subprocess.TimeoutExpired):  # sse-starlette looks twice a second.
        server.process.wait(0.7)
    (tmp_path / "go").touch()
    assert b"last" in write.read()
    assert endless.read().strip() == b"data: first"
    server.says("app: ended")
    assert "Traceback" not in server.log
