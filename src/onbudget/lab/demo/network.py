"""The bad network in front of inventory. Each order brings along the faults that it will meet."""

import asyncio
import json
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from onbudget.lab.demo import shop
from onbudget.lab.faultserver import Attempts
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send

REPLY_LOST = 502
"""The one fault that strikes after the work, as when a proxy loses the answer."""
SETTLE = 0.1
"""The ledger waits this long after the last request that was held up has got through."""


class Network:
    """`GET /ledger` tells what has arrived, and what was reserved."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._attempts = Attempts()
        self._last_due = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["path"] == "/ledger":
            await asyncio.sleep(self._last_due + SETTLE - time.monotonic())
            ledger = {"attempts": self._attempts, "reservations": shop.reservations}
            await JSONResponse(ledger)(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._carry(scope, receive, send)

    async def _carry(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Read first: a request that is held up still arrives, though its sender has given up.
        body = await Request(scope, receive).body()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        async def lose(message: Message) -> None:
            pass

        order = json.loads(body)
        fate = self._attempts.fate(order["id"], order["faults"])
        self._last_due = max(self._last_due, time.monotonic() + fate.seconds)
        if fate.seconds:
            await asyncio.sleep(fate.seconds)
        if fate.status in (200, REPLY_LOST):
            await self._app(scope, receive_again, send if fate.status == 200 else lose)
        if fate.status != 200:
            await Response(status_code=fate.status)(scope, receive, send)


def plain() -> App:
    from onbudget.lab.demo.plain import inventory

    return Network(inventory)


def guarded() -> App:
    from onbudget.lab.demo.inventory import app

    return Network(app)
