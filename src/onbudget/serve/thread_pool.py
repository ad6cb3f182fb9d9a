"""A pool of threads that can say what they are doing."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple


class Full(NamedTuple):
    """A pool with no free thread."""

    size: int
    jobs: frozenset[object]
    """It stays equal for as long as no job ends or makes progress."""
    has_queue: bool


class Executor(ThreadPoolExecutor):
    def __init__(self, size: int, name: str) -> None:
        super().__init__(size, name)
        self._size = size
        self._watched: dict[Future[Any], Callable[[], int]] = {}

    def watch(self, job: Future[Any], progress: Callable[[], int] = lambda: 0) -> None:
        """Only the jobs that are watched count towards a full pool."""
        self._watched[job] = progress
        job.add_done_callback(self._watched.pop)

    def full(self) -> Full | None:
        if len(jobs := self._watched.copy()) < self._size:
            return None
        running = frozenset((job, progress()) for job, progress in jobs.items() if job.running())
        if len(running) < self._size:
            return None
        return Full(self._size, running, has_queue=len(jobs) > self._size)
