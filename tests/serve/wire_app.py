"""A bare ASGI app that reports what the connection gave it."""

import asyncio
import contextvars
import json
import os
import sys
from collections import defaultdict

if os.environ.get("LOOP") == "asyncio":
    sys.modules["uvloop"] = None

user = contextvars.ContextVar("user")
user.set("set at import")
gates = defaultdict(asyncio.Event)
outcomes = defaultdict(lambda: asyncio.get_running_loop().create_future())


async def read(receive):
    body = bytearray()
    while (message := await receive())["type"] == "http.request":
        body += message["body"]
        if not message["more_body"]:
            return body.decode()
    return None


async def app(scope, receive, send):
    if scope["type"] == "lifespan":
        return
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
        await send({"type": "websocket.send", "text": user.get()})
        return
    action, name = scope["path"][1:], scope["query_string"].decode()
    status, answer = 200, {"user": user.get(), "loop": type(asyncio.get_running_loop()).__module__}
    user.set("an earlier caller")
    if action == "echo":
        answer["body"] = await read(receive)
        answer["headers"] = [name.decode() for name, _ in scope["headers"]]
    elif action == "late":
        await gates[name].wait()
        body = await read(receive)
        outcomes[name].set_result(body and len(body))
    elif action == "wait":
        try:
            await gates[name].wait()
        except asyncio.CancelledError:
            outcomes[name].set_result("cancelled")
            raise
    elif action == "listen":  # As a streaming response does, again and again.
        while not gates[name].is_set():
            listening = asyncio.ensure_future(receive())
            await asyncio.sleep(0.001)
            listening.cancel()
    elif action == "open":
        gates[name].set()
    elif action == "outcome":
        answer = await outcomes[name]
    elif action == "refuse":
        status = 413
    body = json.dumps(answer).encode()
    headers = [(b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
