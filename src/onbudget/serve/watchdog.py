"""The pools in which handlers run their blocking code: their size, and whether they are used up."""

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
from onbudget.serve.thread_pool import Executor, Full
from onbudget.serve.wsgi.bridge import Bridge

T = TypeVar("T")


class Pools:
    """Make it on the event loop, before the app's lifespan, which may then change the sizes."""

    def __init__(self, app: object, threads: int | None) -> None:
        # Name look-ups use this pool too, so it is never smaller than asyncio would make it.
        size = max(threads or 0, min(32, (os.cpu_count() or 1) + 4))
        asyncio.get_running_loop().set_default_executor(default := _Default(size, "asyncio"))
        if threads is not None:
            current_default_thread_limiter().total_tokens = threads
        self._watches = [
            _Watch("threads of asyncio's default executor", default.full),
            _Watch("threads for sync handlers", _Anyio().full),
        ]
        if isinstance(app, Bridge):
            self._watches.append(_Watch("WSGI threads", app.threads.full))

    def used_up(self, settings: RequestSettings) -> str | None:
        """Names a pool whose threads all hang. Call it several times a second."""
        budget = settings.budget if settings.budget < math.inf else RequestSettings().budget
        for watch in self._watches:
            if pool := watch.used_up(patience=budget + settings.overrun):
                return pool
        return None


class _Watch:
    """Judges a pool as a whole, since a request may have several jobs, or answer before one."""

    def __init__(self, name: str, look: Callable[[], Full | None]) -> None:
        self._name, self._look, self._clock = name, look, clock()
        self._jobs: frozenset[object] | None = None
        self._since = 0.0
        self._had_queue = False

    def used_up(self, patience: float) -> str | None:
        if (full := self._look()) is None:
            self._jobs = None
            return None
        now = self._clock()
        if full.jobs != self._jobs:
            self._jobs, self._since, self._had_queue = full.jobs, now, False
        self._had_queue |= full.has_queue
        if now < self._since + patience:
            return None
        # Any of these may have a thread, and a route with a longer budget or none.
        older = [request for request, arrived in unanswered.items() if arrived <= self._since]
        if not all(request.overdue for request in older):
            return None
        # Quiet streams and long background tasks do no harm until other work has to wait.
        harmful = self._had_queue or len(older) >= full.size
        return f"all {full.size} {self._name}" if harmful else None


class _Default(Executor):
    """A job that no request started may be meant to run for good, so it is not watched."""

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = super().submit(work, *args, **kwargs)
        if request_deadline():
            self.watch(job)
        return job


class _Anyio:
    """Some versions of anyio name a job by its task, which is the same for each chunk of a stream.
    So a task of ours joins the queue, and its turn shows that a job has ended."""

    def __init__(self) -> None:
        self._queued: asyncio.Task[None] | None = None

    def full(self) -> Full | None:
        if (limiter := current_default_thread_limiter()).available_tokens > 0:
            return None
        if self._queued is None or self._queued.done():
            self._queued = asyncio.create_task(self._take_a_turn())
        state = limiter.statistics()
        jobs = frozenset([*state.borrowers, self._queued])
        return Full(int(state.total_tokens), jobs, has_queue=state.tasks_waiting > 1)

    async def _take_a_turn(self) -> None:
        async with current_default_thread_limiter():
            pass
