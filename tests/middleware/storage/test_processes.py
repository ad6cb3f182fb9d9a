"""Real servers, with several workers, that are killed and started again."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest
from litestar import Litestar, post
from litestar.middleware import DefineMiddleware

from onbudget import Middleware
from onbudget.middleware.ratelimit.shared_buckets import table_file
from tests.conftest import eventually
from tests.middleware.calls import Handler, call
from tests.peer import free_port

SHOP = """
import asyncio, os, resource
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route
import onbudget

async def order(request):
    with open("runs", "a") as runs:
        runs.write(request.url.path + "\\n")
    while request.url.path != "/order" and not os.path.exists("go"):
        await asyncio.sleep(0.01)
    return PlainTextResponse(os.urandom(8).hex())

async def disk(request):
    room = request.path_params["room"] or resource.RLIM_INFINITY
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    return PlainTextResponse("")

def make(guarded=True):
    app = Starlette(routes=[
        Route("/disk/{room:int}", disk), Route("/{path:path}", order, methods=["POST"]),
    ])
    if guarded:
        routes = {"/limited": {"rate": 0.001, "burst": 6}, "/transaction": {"transaction": True}}
        app.add_middleware(onbudget.Middleware, routes=routes)
    return app

def make_another():
    return make()

app, twin, bare = make(), make(), make(False)
"""


@pytest.fixture(autouse=True)
def shop(tmp_path):
    (tmp_path / "shop.py").write_text(SHOP)


def order(url, key=None, path="/order", **headers):
    headers |= {"idempotency-key": key} if key else {}
    return httpx2.post(url + path, headers=headers, timeout=30, verify=False)


def is_up(url):
    try:
        return httpx2.get(url + "/livez", timeout=30, verify=False)
    except httpx2.TransportError:
        return None


@pytest.fixture
def run(spawn):
    """Start a server without waiting for it."""

    def start(server, app, *arguments, env=None):
        port = str(free_port())
        where = {
            "uvicorn": ["--port", port],
            "gunicorn": ["--bind", f"127.0.0.1:{port}", "-k", "asgi", "--no-control-socket"],
            "onbudget serve": ["--port", port],
        }[server]
        served = spawn([sys.executable, "-m", *server.split(), app, *where, *arguments], env)
        served.url = f"http://127.0.0.1:{port}"
        return served

    return start


def urls(*servers):
    for server in servers:
        eventually(lambda s=server: s.process.poll() is not None or is_up(s.url), 60)
        assert server.process.poll() is None, server.log
    return [server.url for server in servers]


def keys(tmp_path, *arguments):
    command = [sys.executable, "-m", "onbudget", "keys", *arguments]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)


def test_one_app_is_one_app_under_every_server_and_its_twin_is_another(run, tmp_path):
    (tmp_path / "go").touch()
    *same, twin = urls(
        run("onbudget serve", "shop:app", "--workers", "2"),
        run("uvicorn", "shop:app"),
        run("gunicorn", "shop:app", "--workers", "2", "--preload"),
        run("uvicorn", "shop:twin"),
    )
    assert len({order(url, "k").text for url in same * 3}) == 1
    assert "idempotent-replayed" not in order(twin, "k").headers
    assert [order(url, path="/limited").status_code for url in same * 4] == [200] * 6 + [429] * 6
    assert order(twin, path="/limited").status_code == 200


def test_an_app_from_a_factory_is_named_after_that(run):
    one, same, other = urls(
        run("uvicorn", "shop:make", "--factory"),
        run("gunicorn", "shop:make()"),
        run("uvicorn", "shop:make_another", "--factory"),
    )
    assert order(one, "k").text == order(same, "k").text != order(other, "k").text


async def test_after_kill_9_answers_are_kept_and_interrupted_writes_are_unknown(run, tmp_path):
    [url] = urls(server := run("uvicorn", "shop:app"))
    done = order(url, "done")
    paths = {"cut": "/slow%1b[2J", "atomic": "/transaction"}
    cut = [asyncio.create_task(asyncio.to_thread(order, url, *item)) for item in paths.items()]
    runs = tmp_path / "runs"
    await asyncio.to_thread(eventually, lambda: runs.read_text().count("\n") == 3)
    assert json.loads(keys(tmp_path, "list", "--json").stdout) == {"unknown": []}
    server.kill()
    await asyncio.gather(*cut, return_exceptions=True)
    (tmp_path / "go").touch()

    [url] = urls(run("uvicorn", "shop:app"))
    assert order(url, "done").text == done.text
    assert order(url, "atomic", paths["atomic"]).status_code == 200
    assert order(url, "cut", paths["cut"]).json()["reason"] == "outcome_unknown"
    _, row = keys(tmp_path, "list").stdout.splitlines()
    assert row.split()[:3] == ["cut", "'POST", r"/slow\x1b[2J'"]
    assert keys(tmp_path, "release", "done").returncode == 1
    assert keys(tmp_path, "release", "cut").returncode == 0
    assert order(url, "cut", paths["cut"]).status_code == 200
    assert runs.read_text().count("\n") == 5


def test_a_restarted_server_has_full_buckets_and_leaves_no_table_behind(run, tmp_path):
    (tmp_path / "go").touch()
    for _ in range(2):
        [url] = urls(server := run("uvicorn", "shop:app"))
        assert [order(url, "k", "/limited").status_code for _ in range(7)] == [200] * 6 + [429]
        server.kill()
    [folder] = (tmp_path / "state" / "onbudget").glob("[!.]*")
    asyncio.run(call(Middleware(Handler(), rate=1)))
    assert not table_file(folder).exists()


def test_under_plain_uvicorn_a_local_caller_cannot_name_itself(run, tmp_path):
    guard = "import onbudget, shop\napp = onbudget.Middleware(shop.bare, caller_rate=0.001)"
    (tmp_path / "strict.py").write_text(guard)
    [url] = urls(run("uvicorn", "strict:app"))
    forged = ["192.0.2.1", "192.0.2.2", "192.0.2.3:1_0", "[2001:db8::1]:5", "anyone"]
    replies = [order(url, **{"x-forwarded-for": address}) for address in forged]
    assert [reply.status_code for reply in replies] == [200, 429, 429, 429, 429]


def test_no_file_is_written_before_a_key_and_a_full_disk_loses_none(serve, tmp_path):
    server = serve("shop:bare")
    assert order(server.url).status_code == 200
    assert not (tmp_path / "state").exists()

    first = order(server.url, "before")
    [store] = (tmp_path / "state").rglob("keys.sqlite")
    before = store.read_bytes()
    httpx2.get(f"{server.url}/disk/{Path(f'{store}-wal').stat().st_size}")
    assert [order(server.url, key).status_code for key in "aab"] == [503] * 3
    assert order(server.url).status_code == 200
    assert store.read_bytes() == before
    assert server.log.count(" ERROR ") == 1
    assert "keys.sqlite: disk I/O error" in server.log

    httpx2.get(f"{server.url}/disk/0")
    assert order(server.url, "before").text == first.text
    assert order(server.url, "a").status_code == 200
    server.signal()
    assert server.wait() == 0
    assert list(store.parent.iterdir()) == [store]


def test_a_read_only_folder_refuses_keyed_writes_alone(serve, tmp_path):
    (folder := tmp_path / "locked").mkdir(0o500)
    if os.geteuid() == 0:  # No mode stops root, but a file in the folder's place does.
        folder.rmdir()
        folder.touch()
    server = serve("shop:bare", toml=f'[server]\nstore_dir = "{folder}"\nrate = 1000')
    assert [order(server.url, key).status_code for key in ("a", "b", None)] == [503, 503, 200]
    [line] = [line for line in server.log.splitlines() if " ERROR " in line]
    assert "Errno" in line


def test_a_script_with_no_server_meets_no_keys_of_its_last_run(tmp_path):
    script = """
import asyncio, onbudget
from tests.middleware.calls import Handler, call
handler = Handler()
for _ in range(2):
    print(asyncio.run(call(onbudget.Middleware(handler, rate=0.001), key="k")).body.decode())
"""
    (tmp_path / "script.py").write_text(script)
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3]), "TMPDIR": str(tmp_path)}
    for _ in range(2):
        printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, env=env)
        assert printed == b"run 1\nrun 2\n"
    assert not [*tmp_path.glob("onbudget-*"), *tmp_path.glob("state")]


async def test_litestar_has_one_limit_for_all_its_routes():
    async def handle() -> str:
        return "made"

    middleware = [DefineMiddleware(Middleware, rate=0.001)]
    app = Litestar([post("/a")(handle), post("/b")(handle)], middleware=middleware)
    assert [(await call(app, f"POST /{path}")).status for path in "ab"] == [201, 429]
