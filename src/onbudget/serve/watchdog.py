"""Set the size of the thread pools that handlers use, and notice when all threads of one hang."""

import asyncio
import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from anyio.to_thread import current_default_thread_limiter

from onbudget.config.settings import RequestSettings
from onbudget.deadlines.scope import request_deadline
from onbudget.deadlines.timers import clock
from onbudget.middleware.budget.budget import unanswered
from onbudget.serve.thread_pool import Saturation, ThreadPool
from onbudget.serve.wsgi.bridge import Bridge

T = TypeVar("T")


class Watchdog:
    """Create it on the event loop before the app's lifespan, so the app can change the sizes."""

    def __init__(self, app: object, threads: int | None) -> None:
        # Name look-ups use this pool too, so it is never smaller than asyncio would make it.
        size = max(threads or 0, min(32, (os.cpu_count() or 1) + 4))
        default = _DefaultExecutor(size, "asyncio")
        asyncio.get_running_loop().set_default_executor(default)
        if threads is not None:
            current_default_thread_limiter().total_tokens = threads
        self._pools = [
            _PoolCheck("threads of asyncio's default executor", default.saturation),
            _PoolCheck("threads for sync handlers", _AnyioPool().saturation),
        ]
        if isinstance(app, Bridge):
            self._pools.append(_PoolCheck("WSGI threads", app.threads.saturation))

    def check(self, settings: RequestSettings) -> str | None:
        """Return the name of a pool whose threads all hang. Call it several times a second."""
        budget = settings.budget if settings.budget < math.inf else RequestSettings().budget
        for each in self._pools:
            if pool := each.check(timeout=budget + settings.overrun):
                return pool
        return None


class _PoolCheck:
    """Checks a pool as a whole, because a request may have many jobs, or end before its job."""

    def __init__(self, name: str, saturation: Callable[[], Saturation | None]) -> None:
        self._name, self._saturation, self._clock = name, saturation, clock()
        self._jobs: frozenset[object] | None = None
        self._since = 0.0
        self._had_queue = False

    def check(self, timeout: float) -> str | None:
        if (saturation := self._saturation()) is None:
            self._jobs = None
            return None
        now = self._clock()
        if saturation.jobs != self._jobs:
            self._jobs, self._since, self._had_queue = saturation.jobs, now, False
        self._had_queue |= saturation.has_queue
        if now < self._since + timeout:
            return None
        # Any of these requests may hold a thread, and its route may have a longer budget or none.
        older = [request for request, arrived in unanswered.items() if arrived <= self._since]
        if not all(request.overdue for request in older):
            return None
        # Quiet streams and long background tasks do no harm until other work has to wait.
        harmful = self._had_queue or len(older) >= saturation.size
        return f"all {saturation.size} {self._name}" if harmful else None


class _DefaultExecutor(ThreadPool):
    """A job that no request started may be meant to run forever, so it is not watched."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = super().submit(work, *args, **kwargs)
        if request_deadline():
            self.watch(job)
        return job


class _AnyioPool:
    """Some versions of anyio identify a job by its task, which is the same for all the chunks of a
    stream. So we queue a task of our own. When it gets a thread, we know that a job has ended."""

    def __init__(self) -> None:
        self._queued: asyncio.Task[None] | None = None

    def saturation(self) -> Saturation | None:
        if (limiter := current_default_thread_limiter()).available_tokens > 0:
            return None
        if self._queued is None or self._queued.done():
            self._queued = asyncio.create_task(self._wait_for_thread())
        state = limiter.statistics()
        jobs = frozenset([*state.borrowers, self._queued])
        return Saturation(int(state.total_tokens), jobs, has_queue=state.tasks_waiting > 1)

    async def _wait_for_thread(self) -> None:
        async with current_default_thread_limiter():
            pass
