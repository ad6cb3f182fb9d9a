"""Call an ASGI app as a server does, noting when the answer came."""

import asyncio
import json


class Caller:
    def __init__(self, app, method="GET", path="/", headers=None, body=((0, b""),), **more):
        """`body` is its chunks, each with the seconds that it takes to arrive."""
        self.status = self.answered_at = None
        self.headers, self.body = {}, b""
        self._chunks, self._over = list(body), asyncio.Event()
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.3"},
            "http_version": "1.1",
            "method": method,
            "scheme": "http",
            "path": path,
            "query_string": b"",
            "headers": [(k.lower().encode(), v.encode()) for k, v in (headers or {}).items()],
            "client": ("127.0.0.1", 1),
            "server": ("127.0.0.1", 80),
            **more,
        }
        self.task = asyncio.create_task(app(scope, self._receive, self._send))

    def __await__(self):
        yield from self.task
        return self

    def leave(self):
        self._chunks.clear()  # As uvicorn drops what has not been read.
        self._over.set()

    def json(self):
        return json.loads(self.body)

    async def _receive(self):
        if self._chunks:
            wait, chunk = self._chunks[0]
            if wait:
                await asyncio.sleep(wait)
        if self._chunks:
            del self._chunks[0]
            return {"type": "http.request", "body": chunk, "more_body": bool(self._chunks)}
        await self._over.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if message["type"] == "http.response.start":
            assert self.status is None, "two responses"
            self.status = message["status"]
            self.headers = {k.decode(): v.decode() for k, v in message.get("headers", ())}
            self.answered_at = round(asyncio.get_running_loop().time(), 6)
        else:
            self.body += message.get("body", b"")
            if not message.get("more_body"):
                self._over.set()
