"""The demo's real processes. test_acts.py checks the other acts on the virtual clock."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import pytest
from typer.testing import CliRunner

from onbudget.cli.main import app
from onbudget.errors import ConfigError
from onbudget.lab.demo import acts, deployment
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


def test_a_restart_loses_orders_only_on_the_plain_side_and_no_file_is_left(monkeypatch, tmp_path):
    # A lighter load and a slower balancer, so that a busy machine keeps up.
    monkeypatch.setattr(acts, "USUAL_RATE", 25)
    monkeypatch.setattr(deployment, "CHECK_EVERY", 0.8)
    monkeypatch.setattr(deployment, "DRAIN_DELAY", 1.2)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setenv("ONBUDGET_RATE", "not for the demo")
    monkeypatch.setenv("HTTP_PROXY", "http://127.0.0.1:1")
    limits, close = [], deployment.Deployment.close

    def note_limits(side):
        limits.extend([side.limits] if side.limits.exists() else [])
        close(side)

    monkeypatch.setattr(deployment.Deployment, "close", note_limits)
    result = CliRunner().invoke(app, ["demo", "restart", "--json"])
    (act,) = json.loads(result.stdout)["acts"]
    assert (result.exit_code, act["promises"]) == (0, {"no order is lost or fails": True}), act
    assert act["figures"]["onbudget"]["reserved_twice"] == 0
    assert act["figures"]["plain"]["lost"] > 0
    assert not acts.ACTS["restart"].promises["no order is lost or fails"](act["figures"]["plain"])
    assert limits and not any(file.exists() for file in limits)
    assert not list(tmp_path.iterdir())


async def test_runaway_queries_take_the_pool_only_on_the_plain_side(monkeypatch, tmp_path):
    # A lighter load with more runaways and a longer budget, so that a busy machine keeps up.
    for name, value in {"USUAL_RATE": 10, "RUNAWAY_EVERY": 3, "REPORT_BUDGET": 0.6}.items():
        monkeypatch.setattr(acts, name, value)
    with (
        deployment.Deployment("plain", str(tmp_path)) as plain,
        deployment.Deployment("onbudget", str(tmp_path)) as ours,
    ):
        result = await acts.play_act("runaway", {"plain": plain, "onbudget": ours})
    assert result.promises == {"99% of the healthy requests succeed": True}, result
    assert result.figures["plain"]["success"] < 0.7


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


@pytest.mark.parametrize(("twice", "status", "verdict"), [(0, 0, "All 1"), (3, 1, "1 of 1")])
def test_a_broken_promise_exits_1(monkeypatch, twice, status, verdict):
    async def play(sides):
        figures = {"success": 0.9999, "p50_ms": 25.4, "reserved_twice": twice}
        return {"plain": figures, "onbudget": figures}

    promises = {"once": lambda row: row["reserved_twice"] == 0}
    monkeypatch.setitem(acts.ACTS, "errors", acts.Act("Replies get lost.", play, promises))
    monkeypatch.setattr(deployment, "deploy_both", nullcontext)
    result = CliRunner().invoke(app, ["demo", "errors"])
    text = " ".join(result.output.split())
    assert result.exit_code == status
    assert f"onbudget 99.9% 25 ms {twice} {'BROKEN' if twice else 'kept'}: once {verdict}" in text


def test_an_unknown_act_is_refused():
    error = CliRunner().invoke(app, ["demo", "spkie"]).exception
    assert isinstance(error, ConfigError) and "calm, runaway" in str(error)


async def test_a_server_that_cannot_start_says_why():
    with Server("no_such_server") as server, pytest.raises(ChildProcessError, match="no_such"):
        await server.ready()
