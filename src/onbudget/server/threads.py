"""Tell whether a handler is running in a thread, where a cancellation cannot reach it."""

import asyncio
from typing import Any

# Where frameworks wait for a thread that has started. Waiting for a free one is further down.
_THREAD_WAITS = (
    "AsyncIOBackend.run_sync_in_worker_thread",  # Starlette, FastAPI
    "SyncToAsync.__call__",  # Django
    "ThreadSensitiveContext.__aexit__",
    "_run_sync_asyncio",  # Litestar
    "WSGIResponder.__call__",  # WSGI apps, through a2wsgi
    "to_thread",
)


def waits_for_thread(task: asyncio.Task[Any]) -> bool:
    """Frameworks have no common way to say so, so look at what the task is waiting in."""
    innermost = ""
    step: Any = task.get_coro()
    while hasattr(step, "cr_await"):
        if step.__qualname__ not in ("wait", "_wait"):  # asyncio's own, which say nothing.
            innermost = step.__qualname__
        step = step.cr_await
    return innermost in _THREAD_WAITS
