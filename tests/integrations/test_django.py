"""Django's settings are global, so each database gets a server of its own."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from onbudget.lab.load import RawClient
from onbudget.lab.processes import Server
from tests.integrations.case import SLOW

DRIVERS = ["sqlite3", "psycopg", "psycopg2"]
CONFIG = """
[server]
budget = "400ms"
[routes."POST /cut_once"]
transaction = true
[routes."POST /slow_after_commit"]
transaction = true
[routes."GET /create"]
budget = "20s"
[routes."GET /state"]
budget = "20s"
"""


@pytest.mark.parametrize("interface", ["wsgi", "asgi"])
@pytest.mark.parametrize("driver", DRIVERS)
async def test_the_orm_obeys_the_deadline(request, tmp_path, driver, interface):
    database = tmp_path / "db" if driver == "sqlite3" else request.getfixturevalue("postgres").port
    (tmp_path / "onbudget.toml").write_text(CONFIG)
    env = {"DRIVER": driver, "DATABASE": str(database), "XDG_STATE_HOME": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(
        [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH", "")]
    )
    command = "onbudget", "serve", f"tests.integrations.django_app:{interface}", "--port=0"

    async def status(path, method="GET"):
        headers = {"Idempotency-Key": path} if method == "POST" else {}
        while (reply := await client.send(method, path, headers=headers)).status == 409:
            await asyncio.sleep(0.02)  # The first copy is still running.
        return reply.status

    async def state():
        return json.loads((await client.send("GET", "/state")).body)

    with (
        Server(*command, env=env, cwd=str(tmp_path)) as server,
        RawClient((await server.ready()).port, timeout=SLOW / 2) as client,
    ):
        assert await status("/create") == 200
        assert await status("/uncaught") == 504
        assert await state() == {"orders": 0, "errors": [True]}

        assert [await status("/cut_once", "POST") for _ in range(2)] == [504, 200]
        assert await state() == {"orders": 2, "errors": [True] * 2}

        assert [await status("/slow_after_commit", "POST") for _ in range(2)] == [504, 200]
        assert await state() == {"orders": 3, "errors": [True] * 2}

        if driver == "psycopg":
            assert await status("/empty_pool") == 504
            assert await state() == {"orders": 3, "errors": [True] * 3}
