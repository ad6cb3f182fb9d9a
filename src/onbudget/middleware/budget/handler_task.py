"""The task in which a request's handler runs."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from onbudget.deadlines.cancel_scope import CancelScope
from onbudget.middleware.asgi import Message, Scope, Send


class HandlerTask(CancelScope):
    """Its `send` sees a response start before the app's middlewares have passed that on."""

    def __init__(self, loop: asyncio.AbstractEventLoop, scope: Scope, send: Send) -> None:
        CancelScope.__init__(self, loop)
        self.app, self._send, self.answered = scope.get("app"), send, False

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.answered = True
        return self._send(message)


async def send_empty_response(send: Send, status: int) -> None:
    """For a handler that was stopped. An outer middleware would treat no response as a bug."""
    with suppress(OSError):  # This is how some servers say that the caller has left.
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": b""})
