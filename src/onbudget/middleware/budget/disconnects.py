"""Notice that the caller has left, and decide when the app learns of it."""

import asyncio
from collections.abc import Callable

from onbudget.deadlines.blocks import POLL_INTERVAL
from onbudget.deadlines.scope import begin_grace_for_cancellation
from onbudget.middleware.asgi import Message
from onbudget.middleware.budget.receive_buffer import ReceiveBuffer
from onbudget.middleware.budget.state import FINISHED, TIMED, BudgetState


class Disconnects:
    def __init__(
        self, budget: BudgetState, buffer: ReceiveBuffer, on_disconnect: Callable[[], None]
    ) -> None:
        self._budget, self._buffer, self._on_disconnect = budget, buffer, on_disconnect
        self._changed = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        self.listeners = 0
        """How many of the app's tasks have the whole body, and are waiting for a disconnect."""
        self.delivered = False

    def watch(self) -> None:
        self._watching = self._watching or self._budget.start_task(self._watch())

    async def _watch(self) -> None:
        if await self._buffer.wait_for_disconnect():
            self._on_disconnect()

    async def listen(self) -> Message:
        """The app's `receive`, after the end of the body."""
        budget = self._budget
        self.listeners += 1
        try:
            message = await self._buffer.get()
            if message["type"] == "http.disconnect":
                self._on_disconnect()
                if not budget.is_read:
                    await self._hold_back()
                while budget.state in TIMED and budget.is_protected():
                    await asyncio.sleep(POLL_INTERVAL)
                begin_grace_for_cancellation(budget.deadline)  # The app may now cancel its view.
                self.delivered = True
            return message
        finally:
            self.listeners -= 1

    async def _hold_back(self) -> None:
        """Django's views and Starlette's streams stop on a disconnect. So a write gets one only
        when it has finished or is being stopped. Once it streams, it has `overrun` to finish."""
        budget = self._budget
        while not (budget.state is FINISHED or budget.stopped):
            limit = None if budget.state in TIMED else min(budget.overrun, 1e9)
            try:
                async with asyncio.timeout(limit):
                    await self._changed.wait()
            except TimeoutError:
                return

    def wake_listeners(self) -> None:
        self._changed.set()
        self._changed.clear()

    def close(self) -> None:
        self.wake_listeners()
        if self._watching is not None:
            self._watching.cancel()
