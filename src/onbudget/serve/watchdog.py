"""Set the size of the thread pools that handlers use, and notice when all threads of one hang."""

import asyncio
import math
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from anyio.to_thread import current_default_thread_limiter

from onbudget.config.settings import RequestSettings
from onbudget.deadlines.scope import request_deadline
from onbudget.deadlines.timers import clock
from onbudget.middleware.budget.budget import unanswered


@dataclass
class Saturation:
    """The state of a pool that has no free thread."""

    size: int
    jobs: frozenset[object]  # It changes whenever a job ends or makes progress.
    had_queue: bool
    since: float = field(default_factory=lambda: clock()())

    def is_hung(self, timeout: float) -> bool:
        """Judge the pool as a whole, because a request may have many jobs, or end before them."""
        if clock()() < self.since + timeout:
            return False
        # Any of these requests may hold a thread, and its route may have a longer budget or none.
        older = [request for request, arrived in unanswered.items() if arrived <= self.since]
        # Quiet streams and long background tasks do no harm until other work has to wait.
        harmful = self.had_queue or len(older) >= self.size
        return harmful and all(request.overdue for request in older)


class ThreadPool(ThreadPoolExecutor):
    def __init__(self, size: int, name: str) -> None:
        super().__init__(size, name)
        self._size = size
        self._watched: dict[Future[Any], Callable[[], int]] = {}

    def watch(self, job: Future[Any], progress: Callable[[], int] = lambda: 0) -> None:
        """Only watched jobs count towards saturation."""
        self._watched[job] = progress
        job.add_done_callback(self._watched.pop)

    def saturation(self) -> Saturation | None:
        if len(jobs := self._watched.copy()) < self._size:
            return None
        running = frozenset((job, progress()) for job, progress in jobs.items() if job.running())
        if len(running) < self._size:
            return None
        return Saturation(self._size, running, had_queue=len(jobs) > self._size)


class Watchdog:
    """Create it on the event loop before the app's lifespan, so the app can change the sizes."""

    def __init__(self, threads: int | None, wsgi_pool: ThreadPool | None) -> None:
        # Name look-ups use this pool too, so it is never smaller than asyncio would make it.
        size = max(threads or 0, min(32, (os.cpu_count() or 1) + 4))
        default = _DefaultExecutor(size, "asyncio")
        asyncio.get_running_loop().set_default_executor(default)
        if threads is not None:
            current_default_thread_limiter().total_tokens = threads
        self._pools = {
            "threads of asyncio's default executor": default.saturation,
            "threads for sync handlers": _AnyioPool().saturation,
        }
        if wsgi_pool is not None:
            self._pools["WSGI threads"] = wsgi_pool.saturation
        self._last_seen: dict[str, Saturation | None] = {}

    def check(self, settings: RequestSettings) -> str | None:
        """Return the name of a pool whose threads all hang. Call it several times a second."""
        budget = settings.budget if settings.budget < math.inf else RequestSettings().budget
        for name, saturation in self._pools.items():
            before = self._last_seen.get(name)
            now = self._last_seen[name] = saturation()
            if now and before and now.jobs == before.jobs:
                now.since, now.had_queue = before.since, now.had_queue or before.had_queue
                if now.is_hung(timeout=budget + settings.overrun):
                    return f"all {now.size} {name}"
        return None


class _DefaultExecutor(ThreadPool):
    """A job that no request started may be meant to run forever, so it is not watched."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        job = super().submit(work, *args, **kwargs)
        if request_deadline():
            self.watch(job)
        return job


class _AnyioPool:
    """Some versions of anyio identify a job by its task, which is the same for all the chunks of a
    stream. So we queue a task of our own. When it gets a thread, we know that a job has ended."""

    _queued: asyncio.Task[None] | None = None

    def saturation(self) -> Saturation | None:
        if (limiter := current_default_thread_limiter()).available_tokens > 0:
            return None
        if self._queued is None or self._queued.done():
            self._queued = asyncio.create_task(self._wait_for_thread())
        state = limiter.statistics()
        jobs = frozenset([*state.borrowers, self._queued])
        return Saturation(int(state.total_tokens), jobs, had_queue=state.tasks_waiting > 1)

    async def _wait_for_thread(self) -> None:
        async with current_default_thread_limiter():
            pass
