"""Behind a real nginx, an app gives the same answers under `onbudget serve` as under uvicorn."""

import random
import re
import sys
from contextlib import suppress

import httpx2
import pytest

from tests.conftest import ROOT, eventually
from tests.nginx import running_nginx

# As a proxy that has ended TLS passes requests on.
PROXY = """
client_max_body_size 0;
proxy_http_version 1.1;
proxy_request_buffering off;
proxy_buffering off;
proxy_set_header Host shop.test;
proxy_set_header X-Forwarded-Proto https;
proxy_set_header X-Forwarded-For 203.0.113.9;
server {{
    listen LISTEN;
    location / {{ proxy_pass http://127.0.0.1:{shop}; }}
    location /admin {{ proxy_pass http://127.0.0.1:{office}; }}
}}
"""
FILE = random.Random(0).randbytes(2_000_000)


def responses(web):
    """Each response, in the order in which a user of both apps would get them."""
    page = {"Origin": "https://page.test"}
    yield web.options("/api/orders/", headers={**page, "Access-Control-Request-Method": "POST"})
    yield web.post("/api/orders/", json={"item": "tea"}, headers=page)
    yield web.post("/api/orders", json={"item": "tea"})
    yield web.post("/api/orders/", json={"wrong": 1})
    yield web.post("/api/orders/", json={"item": "x" * 20_000})
    yield web.get("/api/orders/0", headers=page)
    yield web.get("/api/orders/0", headers={"Accept-Encoding": "identity"})
    yield web.head("/api/orders/0")
    yield web.get("/api/orders/7")  # An IndexError.
    yield web.get("/api//orders/0")
    yield web.post("/api/uploads", files={"file": FILE})
    yield web.put("/api/raw", content=iter([FILE[:999], FILE[999:]]))
    yield web.get("/api/events")
    for _ in range(6):  # Twice as many callers hang up as the pool has connections.
        with suppress(httpx2.ReadTimeout):
            web.get("/api/orders/0?wait=0.2", timeout=httpx2.Timeout(30, read=0.05))
    eventually(lambda: web.get("/api/about").json()["free"] == 3)
    yield web.get("/api/about")

    yield web.get("/admin")
    yield web.get("/admin/")
    yield web.get("/admin/login/")

    def submit(path, origin="https://shop.test", **form):
        form["csrfmiddlewaretoken"] = web.cookies["csrftoken"]
        return web.post(path, data=form, headers={"Origin": origin})

    yield submit("/admin/login/", "https://other.test", username="admin", password="word")
    yield submit("/admin/login/?next=/admin/", username="admin", password="word")
    yield submit("/admin/auth/group/add/", name="Staff")
    yield web.get("/admin/auth/group/")


def comparable(response):
    """Without what differs from one run to the next: dates, sessions and CSRF tokens."""
    headers = [
        (name, value.partition("=")[0] if name == "set-cookie" else value)
        for name, value in response.headers.multi_items()
        if name not in ("date", "expires")
    ]
    return response.status_code, headers, re.sub(r'value="\w{64}"', "", response.text)


def port_of(process):
    return eventually(lambda: re.search(r"on http://127.0.0.1:(\d+)\s", process.log), 90)[1]


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
def test_the_answers_are_the_same(spawn, tmp_path, loop):
    (hidden := tmp_path / "hidden").mkdir()
    if loop == "asyncio":
        (hidden / "sitecustomize.py").write_text("import sys; sys.modules['uvloop'] = None")
    servers = {"uvicorn": {}, "onbudget serve": {}}
    for server, processes in servers.items():
        for app in ("shop", "office"):
            command = [*server.split(), f"tests.serve.parity.{app}:app", "--port=0"]
            env = {"PYTHONPATH": f"{hidden}:{ROOT}"}
            processes[app] = spawn([sys.executable, "-m", *command], env)

    answers = []
    for processes in servers.values():
        ports = {app: port_of(process) for app, process in processes.items()}
        with (
            running_nginx(PROXY.format(**ports), tmp_path) as proxy,
            httpx2.Client(base_url=proxy.url, timeout=30) as web,
        ):
            assert web.get("/loop").json() == loop
            answers.append([comparable(response) for response in responses(web)])

    under_uvicorn, under_serve = answers
    for theirs, ours in zip(under_uvicorn, under_serve, strict=True):
        assert ours == theirs
    assert [status for status, *_ in under_serve] == [
        *(200, 201, 307, 422, 413, 200, 200, 200, 500, 404, 200, 200, 200, 200),
        *(301, 302, 200, 403, 302, 302, 200),
    ]
    assert "https://shop.test/api/orders/0" in under_serve[1][2]
    assert "203.0.113.9" in under_serve[13][2] and "Staff" in under_serve[-1][2]
