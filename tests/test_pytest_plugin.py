import os
import subprocess
import sys

import pytest

from tests.conftest import ROOT

TESTS = """
import asyncio, logging, multiprocessing, os, sys
from pathlib import Path
import onbudget, pytest
from onbudget.telemetry.logs import throttled

def test_the_plugin_is_light():
    assert not {"numpy", "starlette", "httpx2"} & sys.modules.keys()

attempts = []

@onbudget.retry(on=OSError, policy=onbudget.Policy(attempts=3, backoff=0))
def fail():
    attempts.append(1)
    raise OSError

@pytest.mark.parametrize("turn", [1, 2])
def test_retries_start_again(turn):
    attempts.clear()
    with pytest.raises(OSError):
        fail()
    assert len(attempts) == 3
    for _ in range(100):
        with pytest.raises((OSError, onbudget.CircuitOpen)):
            fail()

@pytest.mark.parametrize("turn", [1, 2])
def test_logs_start_again(turn, caplog):
    throttled(logging.ERROR, "event", "message")
    assert caplog.messages == ["message"]

def serve(name):
    from tests.middleware.calls import Handler, call
    app = onbudget.Middleware(Handler(), name=name)
    assert asyncio.run(call(app, key="k", asgi={"spec_version": "2.3"})).status == 201

def is_stored(name):
    return Path(os.environ["XDG_STATE_HOME"], "onbudget", name).exists()

def test_a_server_in_this_process_has_a_temporary_store():
    serve("live")
    assert not is_stored("live")

def test_a_forked_server_has_its_real_store():
    (child := multiprocessing.get_context("fork").Process(target=serve, args=["forked"])).start()
    child.join()
    assert is_stored("forked")
"""


@pytest.mark.parametrize(
    ("options", "failures"),
    [
        ([], []),
        (
            ["-p", "no:onbudget"],
            [
                "test_retries_start_again[2]",
                "test_logs_start_again[2]",
                "test_a_server_in_this_process_has_a_temporary_store",
            ],
        ),
    ],
)
def test_the_plugin_loads_by_itself_and_keeps_tests_apart(tmp_path, options, failures):
    (tmp_path / "test_app.py").write_text(TESTS)
    others = [f"-pno:{name}" for name in ("anyio", "faker", "hypothesispytest", "xdist")]
    output = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rf", "--tb=line", *others, *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    ).stdout
    failed = [line.split("::")[1].split()[0] for line in output.splitlines() if "FAILED" in line]
    assert failed == failures, output
    assert f"{7 - len(failures)} passed" in output
