"""Cancel a task, and tell that cancellation apart from any other."""

import asyncio


class CancelScope:
    """Belongs to the task that created it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        task = asyncio.current_task(loop)
        if task is None:
            raise RuntimeError("onbudget's async code must run inside an asyncio task.")
        self.task = task
        self._earlier_cancels = task.cancelling()
        self.cancel_called = False

    def cancel(self) -> None:
        if not self.cancel_called:
            self.cancel_called = True
            self.task.cancel()

    def cancelled_by_others(self) -> bool:
        return self.task.cancelling() - self.cancel_called > self._earlier_cancels

    def uncancel(self) -> bool:
        """Take our cancellation back. Returns whether we, and nobody else, cancelled the task."""
        cancelled, self.cancel_called = self.cancel_called, False
        return cancelled and self.task.uncancel() <= self._earlier_cancels
