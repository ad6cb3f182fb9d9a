"""Cancel a handler once, in its own task, so that the awaits in its clean-up can run.

Starlette's `BaseHTTPMiddleware` runs the rest of the app in an anyio task group. A cancellation
that passes through such a group is repeated at every await. So we put a layer of our own just
outside each router, and a cancellation begins and ends there.
"""

import asyncio
from collections.abc import Awaitable
from typing import Any
from weakref import WeakKeyDictionary

import anyio
from starlette.routing import Router

from onbudget.deadlines.blocks import POLL_INTERVAL
from onbudget.deadlines.cancel_scope import CancelScope
from onbudget.errors import DeadlineExceeded
from onbudget.middleware import frameworks
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send
from onbudget.middleware.context import CONTEXT

_TASK_SPAWNING = ("starlette.middleware.base", "BaseHTTPMiddleware")
_MANY_TASKS = 64
_group_hosts: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[float, set[int | None]]] = (
    WeakKeyDictionary()
)


class Handler(CancelScope):
    """The task in which a request's handler runs."""

    __slots__ = ("_send", "answered", "app")

    def __init__(self, loop: asyncio.AbstractEventLoop, scope: Scope, send: Send) -> None:
        CancelScope.__init__(self, loop)
        self.app, self._send = scope.get("app"), send
        self.answered = False

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.answered = True
        return self._send(message)

    def can_be_cancelled_once(self, scope: Scope) -> bool:
        """Not if the request has gone on to an app whose own `CancelPoint` it has not reached, or
        if the cancellation would be repeated or lost on its way to some clean-up."""
        if self.answered or self.cancelled_by_others() or _has_litestar_clean_ups(scope):
            return False
        app = scope.get("app")
        if app is not self.app and frameworks.is_starlette(app):
            add_cancel_points(app)  # A wrapper may have hidden it from us until now.
            return False
        return not _hosts_a_task_group(self.task)


class CancelPoint:
    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope.get(CONTEXT)
        if context is None or (budget := context.budget) is None:
            await self.app(scope, receive, send)
            return
        budget.handler = handler = Handler(context.timers.loop, scope, send)
        cancellation = None
        try:
            if not budget.stop_is_due:
                await self.app(scope, receive, handler.send)
                return
            budget.stopped = True
        except asyncio.CancelledError as error:
            if not handler.uncancel():
                raise
            cancellation = error
        finally:
            budget.handler = None  # What is left to run is the middlewares' clean-up.
            if handler.cancel_called:
                handler.uncancel()
        if not budget.is_read:  # With a response, a middleware might commit half of the work.
            raise DeadlineExceeded("The handler ran past its overrun.") from cancellation
        if not handler.answered:
            await answer_nobody(send, 504 if budget.expired else 499)


async def answer_nobody(send: Send, status: int) -> None:
    """Middleware further out takes the lack of a response for a fault."""
    try:
        await send({"type": "http.response.start", "status": status, "headers": []})
        await send({"type": "http.response.body", "body": b""})
    except OSError:  # How some servers say that the caller has gone.
        return


def add_cancel_points(app: Any) -> bool:
    """Returns whether every request to `app` is on its way to one."""
    for layer in list(frameworks.all_layers(app)):
        if isinstance(layer, Router) and not isinstance(layer.middleware_stack, CancelPoint):
            layer.middleware_stack = CancelPoint(layer.middleware_stack)
        elif frameworks.is_a(layer, *_TASK_SPAWNING) and not _leads_to_a_point(layer.app):
            layer.app = CancelPoint(layer.app)
    return _leads_to_a_point(app)


def _leads_to_a_point(app: Any) -> bool:
    return any(isinstance(layer, Router | CancelPoint) for layer in frameworks.layers(app))


def _hosts_a_task_group(task: asyncio.Task[Any]) -> bool:
    """Finding out means a look at every task, so among many of them one look serves for a while."""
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
    handler: Any = scope.get("route_handler")
    if not frameworks.is_a(handler, "litestar.handlers.base", "BaseRouteHandler"):
        return False
    generators = sum(
        each.has_sync_generator_dependency or each.has_async_generator_dependency
        for each in handler.resolve_dependencies().values()
    )
    return bool(generators > 1)
