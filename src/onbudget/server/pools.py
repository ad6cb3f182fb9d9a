"""The pools in which handlers run their blocking code: their size, and whether they are used up."""

import asyncio
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from onbudget.core.deadline import RequestScope, current_request
from onbudget.server.threads import stuck
from onbudget.server.wsgi import THREADS, Bridge

T = TypeVar("T")


class Pools:
    """Make it on the event loop, before the app's lifespan, which may then change the sizes."""

    def __init__(self, app: object, threads: int | None) -> None:
        self._bridge = app if isinstance(app, Bridge) else None
        self._wsgi_size = threads or THREADS
        # Name look-ups use this pool too, so it is never smaller than asyncio would make it.
        self._executor = _Executor(max(threads or 0, min(32, (os.cpu_count() or 1) + 4)))
        asyncio.get_running_loop().set_default_executor(self._executor)
        if threads is not None:
            _anyio_limiter().total_tokens = threads

    def used_up(self) -> str | None:
        """Names a pool in which every thread runs a request that was given up `overrun` ago."""
        if not stuck:
            return None
        if self._bridge is not None:
            hung = self._bridge.stuck_threads()
            return f"all {hung} WSGI threads" if hung >= self._wsgi_size else None
        requests = [getattr(request, "deadline", None) for request in stuck]
        jobs, size = self._executor.jobs.copy(), self._executor.size
        given_up = set(requests)
        if sum(job.running() and request in given_up for job, request in jobs.items()) >= size:
            return f"all {size} threads of asyncio's default executor"
        if "anyio" in sys.modules:
            # anyio does not say who has a thread. But a request that only waits for one of its
            # threads is cancelled, so the stuck ones that are not in the executor are running.
            limiter, in_executor = _anyio_limiter(), set(jobs.values())
            hung = sum(request not in in_executor for request in requests)
            if min(hung, limiter.borrowed_tokens) >= limiter.total_tokens:
                return f"all {limiter.total_tokens} threads for sync handlers"
        return None


class _Executor(ThreadPoolExecutor):
    """Remembers which request each job belongs to."""

    def __init__(self, size: int) -> None:
        super().__init__(size, "asyncio")
        self.size = size
        self.jobs: dict[Future[Any], RequestScope] = {}

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        job = super().submit(work, *args, **kwargs)
        if request := current_request():
            self.jobs[job] = request
            job.add_done_callback(self.jobs.pop)
        return job


def _anyio_limiter() -> Any:
    from anyio.to_thread import current_default_thread_limiter

    return current_default_thread_limiter()
