"""A type checker accepts `policy=` everywhere, and rejects what httpx2's own types reject."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
START = """
import aiohttp, httpx2, requests, onbudget
from onbudget import AsyncClient, Client, Config, Policy
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
async def later(response: httpx2.Response) -> bool: return True
async def main(a: AsyncClient, c: Client, h: ClientSession, r: Session, config: Config,
               request: httpx2.Request, p: Policy) -> None:
"""
VERBS = ("get", "head", "options", "delete", "post", "put", "patch")
CALLS = [
    *(f"{client}.{verb}('/'," for client in ("await a", "c", "await h", "r") for verb in VERBS),
    *(f"{client}.request('GET', '/'," for client in ("await a", "c", "await h", "r")),
    *(f"{client}.{name}('GET', '/'," for client in "ac" for name in ("stream", "build_request")),
    *(f"{client}.{name}('/'," for client in "ac" for name in ("sse", "websocket")),
    *("await a.query('/',", "c.query('/',", "await a.send(request,", "c.send(request,"),
    *("AsyncClient(", "Client(", "Session(", "config.client('x',", "config.async_client('x',"),
]
RIGHT = [
    *(f"{call} policy=p)" for call in CALLS),
    "ClientSession('http://x', policy=p, on_attempt=print, retry_if=lambda r: r.status == 202)",
    "AsyncClient(retry_if=later, timeout=None, transport=httpx2.AsyncHTTPTransport())",
    "Client(retry_if=lambda r: r.status_code == 202, on_attempt=lambda each: each.number)",
    "(await a.post('/', json={}, headers={'a': 'b'}, timeout=httpx2.Timeout(1))).status_code + 1",
    "c.send(request, stream=True, auth=None, follow_redirects=True).status_code + 1",
    "async with a.stream('GET', '/') as response: response.status_code + 1",
    "with c.websocket('/', subprotocols=['x']) as socket: socket.send_text('x')",
    "async with h.get('/', stream=True, allow_redirects=False) as reply: reply.status + 1",
    "async with ClientSession(headers={}) as entered: await entered.get('/', policy=p)",
    "r.post('/', b'data', timeout=(1, 2)).status_code + 1",
    "plain: tuple[httpx2.Client, aiohttp.ClientSession, requests.Session] = c, h, r",
]
WRONG = [
    *(f"{call} {wrong})" for call in CALLS for wrong in ("policy=3", "polcy=p", "timeout='1'")),
    "ClientSession(policy=3)",
    "ClientSession(headrs={})",
    "ClientSession(timeout='x')",
    "Client(retry_if=later)",
    "Client(transport=httpx2.AsyncHTTPTransport())",
    "AsyncClient(verify=3)",
    "AsyncClient(on_attempt=lambda each: each.no_such_field)",
    "c.get('/', json={})",
    "c.get(3)",
    "c.post('/', headers=3)",
    "c.build_request('GET', '/', follow_redirects=True)",
    "c.send(request, stream='yes')",
    "a.get('/').status_code",
    "with c.stream('GET', '/') as other: other.status",
]


def test_mypy_rejects_each_wrong_line_and_no_other(tmp_path):
    lines = START.splitlines() + [f"    {line}" for line in RIGHT + WRONG]
    (program := tmp_path / "calls.py").write_text("\n".join(lines))
    # In the project's folder, so that mypy uses the cache that checking the source has left.
    command = [sys.executable, "-m", "mypy", str(program)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    numbers = {int(number) for number in re.findall(r"calls\.py:(\d+): error", output)}
    assert [lines[number - 1].strip() for number in sorted(numbers)] == WRONG, output
