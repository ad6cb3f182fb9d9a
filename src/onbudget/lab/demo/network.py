"""The faulty network in front of inventory. Each order carries the faults that it will get."""

import asyncio
import json
import os
import pkgutil
import time
from contextlib import suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse

from onbudget.lab.demo import shop
from onbudget.lab.faultserver import AttemptCounter, apply_outcome
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send, discard

REPLY_LOST = 502
"""The only fault that comes after the work is done, as when a proxy loses the answer."""
SETTLE = 0.1
"""`GET /records` waits this long after the last delayed request has reached inventory."""


class Network:
    """`GET /records` reports which attempts have arrived, and what was reserved."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._attempts = AttemptCounter()
        self._last_due = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif scope["path"] == "/records":
            await asyncio.sleep(self._last_due + SETTLE - time.monotonic())
            records = {"attempts": self._attempts, "reservations": shop.reservations}
            await JSONResponse(records)(scope, receive, send)
        else:
            with suppress(ClientDisconnect):
                await self._forward(scope, receive, send)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Read it first, so that a delayed request still arrives after its sender has given up.
        body = await Request(scope, receive).body()
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        order = json.loads(body)
        outcome = self._attempts.next_outcome(order["id"], order["faults"])
        self._last_due = max(self._last_due, time.monotonic() + outcome.seconds)
        if outcome.status == REPLY_LOST:
            await self._app(scope, receive_again, discard)
        await apply_outcome(outcome, self._app, scope, receive_again, send)


def create_app() -> App:
    return Network(pkgutil.resolve_name(os.environ["INVENTORY_APP"]))
