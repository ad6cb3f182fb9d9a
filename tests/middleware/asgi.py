"""Call an ASGI app as a server does, and record its response."""

import asyncio
import json


class Exchange:
    """One request and its response. `gone` is set when the caller disconnects."""

    def __init__(self, method, path, headers, messages, gone, scope):
        """`messages` yields what the app receives, each after the seconds that it takes."""
        self.status = self.answered_at = None
        self.fields, self.body = [], b""
        self._messages, self._next, self._gone = iter(messages), None, gone or asyncio.Event()
        self.scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [(name.encode(), value.encode()) for name, value in headers],
            **scope,
        }

    @property
    def headers(self):
        return {name.decode(): value.decode() for name, value in self.fields}

    @property
    def problem(self):
        assert self.headers["content-type"] == "application/problem+json"
        return self.status, self.json()["reason"]

    @property
    def replayed(self):
        return self.headers.get("idempotent-replayed") == "true"

    def json(self):
        return json.loads(self.body)

    def leave(self):
        self._messages, self._next = iter(()), None  # As uvicorn drops what has not been read.
        self._gone.set()

    async def receive(self):
        self._next = self._next or next(self._messages, None)
        if self._next and self._next[0]:
            await asyncio.sleep(self._next[0])
        if self._next:
            (_, message), self._next = self._next, None
            return message
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        if message["type"] == "http.response.start":
            assert self.status is None, "two responses"
            self.status, self.fields = message["status"], list(message.get("headers", ()))
            self.answered_at = round(asyncio.get_running_loop().time(), 6)
        self.body += message.get("body", b"")


class Caller(Exchange):
    """Runs in a task of its own, and disconnects when the response ends, as uvicorn reports it."""

    def __init__(self, app, method="GET", path="/", headers=None, body=((0, b""),), **more):
        """`body` is its chunks, each with the seconds that it takes to arrive."""
        body = list(body)
        messages = [
            (wait, {"type": "http.request", "body": chunk, "more_body": n < len(body)})
            for n, (wait, chunk) in enumerate(body, 1)
        ]
        scope = {
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "scheme": "http",
            "client": ("127.0.0.1", 1),
            "server": ("127.0.0.1", 80),
        }
        fields = [(name.lower(), value) for name, value in (headers or {}).items()]
        super().__init__(method, path, fields, messages, None, scope | more)
        self.task = asyncio.create_task(app(self.scope, self.receive, self.send))

    def __await__(self):
        yield from self.task
        return self

    async def send(self, message):
        await super().send(message)
        if message["type"] != "http.response.start" and not message.get("more_body"):
            self._gone.set()
