"""Tell whether a task is waiting for a thread, where a cancellation cannot reach."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class InternalExecutor(ThreadPoolExecutor):
    """Runs our own work, such as a store's. Its jobs do not delay a handler's cancellation."""


def waits_for_thread(task: asyncio.Task[Any]) -> bool:
    """Frameworks have no common way to say so, so look at what the task is waiting in.

    Our own waits for a store do not count, and nor does anyio's wait for a free thread.
    """
    innermost = None
    step: Any = task.get_coro()
    while getattr(step, "cr_frame", None) is not None:
        if step.__qualname__ not in ("wait", "_wait"):  # asyncio's own, which say nothing.
            innermost = step
        step = step.cr_await
    if innermost is None or innermost.cr_frame.f_globals["__name__"].startswith(
        ("onbudget.middleware.idempotency.stores", "onbudget.middleware.storage")
    ):
        return False
    if innermost.__qualname__.endswith(("run_sync_in_worker_thread", "SyncToAsync.__call__")):
        return True  # Starlette and Django.
    # Everyone else awaits the future of `run_in_executor`, which is chained to the thread's.
    callbacks = getattr(getattr(task, "_fut_waiter", None), "_callbacks", None) or ()
    return any("_chain_future" in getattr(call, "__qualname__", "") for call, _ in callbacks)
