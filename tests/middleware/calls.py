"""Call an ASGI app directly, and a handler that counts its runs."""

import asyncio

import httpx2

from tests.middleware.asgi import Exchange

TRANSACTION = {"POST /orders": {"transaction": True}}
RANDOM_KEY = "0b9c7e52-5d0e-4c1b-9f0a-3e6d2a41c877"


async def call(app, target="POST /orders", key=None, body=b"", headers=(), gone=None, **scope):
    """`body` may be an iterable of chunks. `gone` is an event on which the caller leaves."""
    method, _, url = target.partition(" ")
    path, _, query = url.partition("?")
    headers = list(headers.items() if isinstance(headers, dict) else headers)
    headers += [] if key is None else [("idempotency-key", key)]
    scope = {
        "query_string": query.encode(),
        "client": ("192.0.2.1", 5000),
        "server": ("192.0.2.200", 80),
        **scope,
    }

    def messages():
        for chunk in [body] if type(body) is bytes else body:
            part = {"type": "http.request", "body": chunk, "more_body": True}
            yield 0, chunk if isinstance(chunk, dict) else part
        yield 0, {"type": "http.request", "body": b"", "more_body": False}

    exchange = Exchange(method, path, headers, messages(), gone, scope)
    await app(exchange.scope, exchange.receive, exchange.send)
    return exchange


def client_for(app):
    transport = httpx2.ASGITransport(app, raise_app_exceptions=False)
    return httpx2.AsyncClient(transport=transport, base_url="http://app", follow_redirects=True)


class Handler:
    """Answers with the number of its run. While `gate` is clear, it waits."""

    def __init__(self, status=201, headers=(), body=None, error=None):
        self.status, self.headers, self.body, self.error = status, headers, body, error
        self.runs = 0
        self.entered, self.gate = asyncio.Event(), asyncio.Event()
        self.gate.set()

    async def __call__(self, scope, receive, send):
        self.runs += 1
        body = self.body or b"run %d" % self.runs
        self.entered.set()
        await self.gate.wait()
        if self.error:
            raise self.error
        await send(
            {"type": "http.response.start", "status": self.status, "headers": [*self.headers]}
        )
        await send({"type": "http.response.body", "body": body})

    async def hold(self, request):
        """Start a request, and return its task once it is waiting at the gate."""
        self.gate.clear()
        self.entered.clear()
        task = asyncio.create_task(request)
        await asyncio.wait_for(self.entered.wait(), 20)
        return task


async def until(condition):
    """Await `condition()` until it gives something true, and return that."""
    async with asyncio.timeout(20):
        while not (outcome := await condition()):
            await asyncio.sleep(0.01)
    return outcome
