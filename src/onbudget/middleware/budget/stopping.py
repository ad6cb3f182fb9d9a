"""Stop a handler as soon as that is safe, which may be never."""

import asyncio
from concurrent.futures import Future
from weakref import WeakKeyDictionary

import anyio

from onbudget.deadlines.blocks import POLL_INTERVAL
from onbudget.deadlines.scope import begin_grace_for_cancellation
from onbudget.middleware import frameworks
from onbudget.middleware.asgi import Scope
from onbudget.middleware.budget.cancel_points import add_cancel_points
from onbudget.middleware.budget.disconnects import Disconnects
from onbudget.middleware.budget.handler_task import HandlerTask
from onbudget.middleware.budget.state import BudgetState

_DELIVERY_ITERATIONS = 3
_MANY_TASKS = 64
_group_hosts: WeakKeyDictionary[object, tuple[float, set[int | None]]] = WeakKeyDictionary()


async def stop_handler(budget: BudgetState, disconnects: Disconnects) -> None:
    while not disconnects.delivered:
        if await _is_safe_to_stop(budget) and not disconnects.delivered:
            if disconnects.listeners:
                # An app that listens for a disconnect, as Django does, cancels its handler itself.
                _mark_stopped(budget)
                disconnects.wake_listeners()
            elif (handler := budget.handler) and _can_cancel(handler, budget.scope):
                _mark_stopped(budget)
                handler.cancel()
                return
        await asyncio.sleep(POLL_INTERVAL)


def _mark_stopped(budget: BudgetState) -> None:
    if not budget.stopped:
        begin_grace_for_cancellation(budget.deadline)
    budget.stopped = True


async def _is_safe_to_stop(budget: BudgetState) -> bool:
    # A job's result takes a few iterations to reach the handler, and a cancellation would lose it.
    for _ in range(0 if budget.deadline.thread_jobs is None else _DELIVERY_ITERATIONS):
        if _has_thread_job(budget):
            return False
        await asyncio.sleep(0)
    return not (_has_thread_job(budget) or budget.is_protected())


def _has_thread_job(budget: BudgetState) -> bool:
    """A cancellation would not stop the thread. It would only free the request's slot too early.

    A job in an executor's queue can start at any moment, so a write waits for that too.
    """
    return any(
        is_running() or (isinstance(job, Future) and not budget.is_read)
        for job, is_running in (budget.deadline.thread_jobs or {}).copy().items()
    )


def _can_cancel(handler: HandlerTask, scope: Scope) -> bool:
    """Not if the request has gone on to an app whose own `CancelPoint` it has not reached, or if
    the cancellation would be repeated or lost on its way to some clean-up."""
    if handler.answered or handler.cancelled_by_others() or _has_litestar_clean_ups(scope):
        return False
    if (app := scope.get("app")) is not handler.app and frameworks.is_starlette(app):
        add_cancel_points(app)  # A wrapper may have hidden it from us until now.
        return False
    return not _hosts_a_task_group(handler.task)


def _hosts_a_task_group(task: asyncio.Task[object]) -> bool:
    """This has to look at every task. So if there are many, the result is reused for a moment."""
    loop = task.get_loop()
    until, hosts = _group_hosts.get(loop, (0.0, set()))
    if loop.time() >= until:
        tasks = anyio.get_running_tasks()
        hosts = {each.parent_id for each in tasks}
        if len(tasks) > _MANY_TASKS:
            _group_hosts[loop] = loop.time() + POLL_INTERVAL, hosts
    return id(task) in hosts


def _has_litestar_clean_ups(scope: Scope) -> bool:
    """Litestar passes a cancellation to its first generator dependency, and skips the others."""
    handler = scope.get("route_handler")
    if handler is None or not frameworks.is_a(handler, "litestar.handlers", "BaseRouteHandler"):
        return False
    generators = sum(
        each.has_sync_generator_dependency or each.has_async_generator_dependency
        for each in handler.resolve_dependencies().values()
    )
    return bool(generators > 1)
