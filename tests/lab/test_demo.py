"""The promises that depend on the machine's speed are the demo's own to check, when it is run."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest
from typer.testing import CliRunner

from onbudget.cli.main import app
from onbudget.errors import ConfigError
from onbudget.lab.demo import acts
from onbudget.lab.demo.deployment import Deployment
from onbudget.lab.processes import Server
from tests.conftest import eventually


@pytest.fixture
def start_demo(tmp_path):
    """Starts the demo among settings that are not meant for it, with its own TMPDIR."""
    (tmp_path / "tmp").mkdir()
    (tmp_path / "onbudget.toml").write_text("not even TOML")
    (tmp_path / "uvicorn.py").write_text("raise SystemExit('the wrong one')")
    env = {
        "TMPDIR": str(tmp_path / "tmp"),
        "ONBUDGET_RATE": "x",
        "HTTP_PROXY": "http://127.0.0.1:1",
    }
    demos = []

    def start(*arguments):
        command = [sys.executable, "-P", "-m", "onbudget", "demo", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        demos.append(subprocess.Popen(command, cwd=tmp_path, env=os.environ | env, **pipes))
        return demos[-1]

    yield start
    for demo in demos:
        demo.kill()
        demo.communicate()


def processes():
    """The parent of each living process."""
    table = subprocess.check_output(
        ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "stat="], text=True
    )
    rows = [line.split() for line in table.splitlines()]
    return {int(pid): int(parent) for pid, parent, state in rows if not state.startswith("Z")}


def test_a_lost_reply_and_a_restart_harm_only_the_plain_services(start_demo, tmp_path):
    demo = start_demo("errors", "restart", "--json")
    output, errors = demo.communicate(timeout=150)
    assert errors == ""
    report = json.loads(output)
    faults, restart = (act["figures"] for act in report["acts"])
    assert faults["plain"]["reserved_twice"] > 0 == faults["onbudget"]["reserved_twice"]
    assert restart["onbudget"]["success"] > 0.5 and restart["onbudget"]["reserved_twice"] == 0
    assert restart["plain"]["lost"] > 0
    assert demo.returncode == (0 if report["kept"] else 1)
    assert not list((tmp_path / "tmp").iterdir()) and not (tmp_path / "state").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_server_outlives_the_demo(start_demo, tmp_path, number):
    demo = start_demo()

    def servers():
        children = {pid for pid, parent in processes().items() if parent == demo.pid}
        return len(children) >= 2 and children

    started = eventually(servers, 60)
    demo.send_signal(number)
    assert demo.communicate(timeout=60)[1] == ""
    eventually(lambda: not started & processes().keys())
    if number != signal.SIGKILL:
        assert demo.returncode == 128 + number
        assert not list((tmp_path / "tmp").iterdir())


async def test_the_rate_limit_leaves_no_file(tmp_path):
    with closing(Deployment("onbudget", str(tmp_path))) as side:
        await side.start()
        assert side.limits.exists()
    assert not side.limits.exists()


@pytest.mark.parametrize(("twice", "status", "verdict"), [(0, 0, "All 1"), (3, 1, "1 of 1")])
def test_a_broken_promise_exits_1(monkeypatch, twice, status, verdict):
    async def perform(chosen, on_progress, on_scene):
        figures = {"success": 0.9999, "p50_ms": 25.4, "reserved_twice": twice}
        sides = {"plain": figures, "onbudget": figures}
        on_scene(chosen[0].name, acts.Scene("Replies get lost.", sides, {"once": not twice}))

    monkeypatch.setattr(acts, "perform", perform)
    result = CliRunner().invoke(app, ["demo", "errors"])
    text = " ".join(result.output.split())
    assert result.exit_code == status
    assert f"onbudget 99.9% 25 ms {twice} {'BROKEN' if twice else 'kept'}: once {verdict}" in text


def test_an_unknown_act_is_refused():
    error = CliRunner().invoke(app, ["demo", "spkie"]).exception
    assert isinstance(error, ConfigError) and "calm, stalls" in str(error)


async def test_a_server_that_cannot_start_says_why():
    with Server("no_such_server") as server, pytest.raises(ChildProcessError, match="no_such"):
        await server.ready()
