"""Follow the jobs that a request hands to threads, because a cancellation cannot stop them.

Frameworks have no common way to report such a job, so we wrap the methods that start one. Outside
a request and `virtual_time()`, a wrapper only calls the method that it wraps.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeAlias

from onbudget.deadlines.patching import wrap_method
from onbudget.deadlines.scope import current_deadline, request_deadline
from onbudget.private_names import require

Jobs: TypeAlias = dict[object, Callable[[], bool]]
"""Unfinished jobs, each with a function that says whether it is running."""

loop_jobs: dict[asyncio.AbstractEventLoop, Jobs] | None = None
"""Set by `virtual_time()`, which needs all the jobs of each event loop."""


class InternalExecutor(ThreadPoolExecutor):
    """Runs our own work, such as a store's. Its jobs do not delay a handler's cancellation."""


def install_hooks() -> None:
    # anyio's backend is private, but only there do we see every call, however it was imported.
    from anyio._backends import _asyncio

    require("anyio", (_asyncio, "AsyncIOBackend"))
    require("anyio", (_asyncio.AsyncIOBackend, "run_sync_in_worker_thread"))
    wrap_method(_asyncio.AsyncIOBackend, "run_sync_in_worker_thread", _run_in_anyio)
    wrap_method(ThreadPoolExecutor, "submit", _submit)  # asyncio and asgiref use this too.
    wrap_method(ProcessPoolExecutor, "submit", _submit)
    wrap_method(asyncio.BaseEventLoop, "getaddrinfo", _look_up)


def _watchers(*, internal: bool = False) -> list[Jobs]:
    """The collections in which a job that starts now belongs."""
    watchers = []
    if not internal and (request := request_deadline()):
        if request.thread_jobs is None:
            request.thread_jobs = {}
        watchers.append(request.thread_jobs)
    if loop_jobs is not None:
        with suppress(RuntimeError):
            watchers.append(loop_jobs.setdefault(asyncio.get_running_loop(), {}))
    return watchers


def _submit(submit: Callable[..., Future[Any]], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
    job = submit(executor, *args, **kwargs)
    for jobs in _watchers(internal=isinstance(executor, InternalExecutor)):
        jobs[job] = job.running
        job.add_done_callback(jobs.pop)
    return job


async def _run_in_anyio(run: Any, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (watchers := _watchers()):
        return await run(work, *args, **kwargs)
    started = False

    def job(*arguments: Any) -> Any:
        nonlocal started
        started = True
        return work(*arguments)

    for jobs in watchers:
        jobs[job] = lambda: started
    try:
        return await run(job, *args, **kwargs)
    finally:
        for jobs in watchers:
            del jobs[job]


async def _look_up(getaddrinfo: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A DNS look-up changes nothing, so it belongs to no request and the handler may abandon it."""
    token = current_deadline.set(None)
    try:
        return await getaddrinfo(*args, **kwargs)
    finally:
        current_deadline.reset(token)
