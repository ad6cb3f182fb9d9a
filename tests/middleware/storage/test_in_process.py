"""An app that is called in-process gets a temporary store. An app that is served never does."""

import os
import subprocess
import sys

import pytest

from onbudget.middleware.app_stores import is_from_server
from tests.conftest import ROOT

V3 = {"asgi": {"version": "3.0"}}


@pytest.mark.parametrize(
    ("scope", "served"),
    [
        pytest.param({"server": ["127.0.0.1", 80]}, False, id="Starlette"),
        pytest.param(V3 | {"server": ("shop", None), "client": ("::1", 5000)}, False, id="httpx"),
        pytest.param(V3 | {"server": ("::1", 80), "client": ("127.0.0.1", 123)}, False, id="httpx"),
        pytest.param(V3 | {"server": ("127.0.0.1", "80")}, False, id="Django"),
        pytest.param({"asgi": {"spec_version": "2.1"}}, False, id="Quart"),
        pytest.param(V3, False, id="a test client's lifespan"),
        pytest.param(V3 | {"server": ["::1", 80], "client": ["::1", 0]}, True, id="Daphne"),
        pytest.param(V3 | {"server": None, "client": None}, True, id="Daphne, Unix socket"),
        pytest.param(V3 | {"server": ("/run/shop", None)}, True, id="a socket's path"),
        pytest.param({"asgi": {"spec_version": "2.0"}, "server": ("shop", 443)}, True, id="Mangum"),
    ],
)
def test_a_scope_shows_whether_it_comes_from_a_server(scope, served):
    assert is_from_server(scope) == served


PRELUDE = """
import asyncio, httpx2, onbudget
from tests.middleware.calls import Handler, call

KEY = {"idempotency-key": "k"}

async def in_process(app, key="k"):
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app)) as client:
        reply = await client.post("http://127.0.0.1:8000/", headers={"idempotency-key": key})
    return reply.status_code, "idempotent-replayed" in reply.headers

def replayed(reply):
    assert reply.status_code == 201
    return "idempotent-replayed" in reply.headers
"""


@pytest.fixture
def run_twice(tmp_path):
    """The lines that a script prints in its first run, and in its second."""

    def run(script):
        (tmp_path / "script.py").write_text(PRELUDE + script)
        env = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
        command = [sys.executable, "script.py"]
        runs = [subprocess.check_output(command, cwd=tmp_path, env=env, text=True) for _ in "12"]
        assert not list(tmp_path.glob("onbudget-*"))
        return [printed.splitlines() for printed in runs]

    return run


def test_test_clients_never_find_the_keys_of_an_earlier_run(run_twice, tmp_path):
    script = """
import uvicorn
from starlette.responses import Response
from starlette.routing import Mount, Router
from starlette.testclient import TestClient

with TestClient(onbudget.Middleware(Router([Mount("", Response(None, 201))]), name="a")) as client:
    print([replayed(client.post("/", headers=KEY)) for _ in range(2)])
for name in ("a", "b", None, None):
    app = onbudget.Middleware(Handler(), name=name, rate=0.001, burst=1)
    print(name, *asyncio.run(in_process(app, "other")), asyncio.run(in_process(app))[0])
"""
    expected = ["[False, True]", *(f"{name} 201 False 429" for name in ("a", "b", None, None))]
    assert run_twice(script) == [expected, expected]
    assert not (tmp_path / "state").exists()


def test_store_dir_keeps_the_keys_of_an_app_that_is_called_in_process(run_twice):
    script = """
apps = [onbudget.Middleware(Handler(), store_dir="here", rate=0.001, burst=1) for _ in "ab"]
print(*(asyncio.run(in_process(app, key)) for app, key in zip(apps, "ab")))
"""
    assert run_twice(script) == [["(201, False) (201, False)"], ["(201, True) (201, True)"]]


def test_an_app_keeps_its_keys_from_the_moment_that_it_is_served(run_twice):
    script = """
async def main():
    print(await in_process(app, "before"))
    # As Daphne calls it, on the address that the in-process call has also used.
    daphne = {"asgi": {"version": "3.0"}, "server": ("127.0.0.1", 8000)}
    print((await call(app, key="served", **daphne)).replayed)
    print(await in_process(app, "self"), await in_process(inner, "inner"))

app = onbudget.Middleware(Handler(), rate=100)
inner = onbudget.Middleware(Handler(), name="inner")
asyncio.run(main())
"""
    assert run_twice(script) == [
        ["(201, False)", "False", "(201, False) (201, False)"],
        ["(201, False)", "True", "(201, True) (201, True)"],
    ]
