"""A thread pool that reports when all its threads are in use."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple


class Saturation(NamedTuple):
    """The state of a pool that has no free thread."""

    size: int
    jobs: frozenset[object]  # It changes whenever a job ends or makes progress.
    has_queue: bool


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
        return Saturation(self._size, running, has_queue=len(jobs) > self._size)
