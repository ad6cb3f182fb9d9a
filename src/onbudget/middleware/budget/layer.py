"""The budget layer: run each request under its `Budget`."""

import asyncio
import logging
import math

from onbudget.config.settings import RequestSettings
from onbudget.deadlines.headers import INBOUND_DEADLINES, read_deadline
from onbudget.deadlines.scope import current_deadline
from onbudget.middleware.asgi import App, Receive, Scope, Send, has_body
from onbudget.middleware.budget.budget import Budget
from onbudget.middleware.budget.log_hints import for_budget
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import send_problem
from onbudget.telemetry import logs


class BudgetLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app = app
        self._settings = settings
        self.has_cancel_points = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[CONTEXT]
        if context.outer is not None and context.outer.budget is not None:
            context.outer.budget.stop_timer()
        own = context.route.settings.budget
        own = self._settings.budget if own is None else own
        asked = math.inf
        for name, value in scope["headers"]:
            if name in INBOUND_DEADLINES:
                asked = min(asked, read_deadline(name, value))
        if own <= 0 or asked <= 0:
            detail = "The deadline had passed before the request could start."
            advice = for_budget(scope, shortened=own > 0)
            await send_problem(scope, send, 504, "deadline", detail, advice=advice)
            return

        context.budget = budget = Budget(scope, receive, send, own, asked, self._settings.overrun)
        if self.has_cancel_points:
            budget.handler = None
        token = current_deadline.set(budget.deadline)
        try:
            if not budget.is_read and has_body(scope):
                await budget.secure_body()
            await self._app(scope, budget.receive, budget.send)
        except asyncio.CancelledError:
            if not budget.uncancel():
                raise
        except Exception as error:
            if budget.lost_its_body:
                _log_lost_body(error)
            elif not budget.expired:
                raise
            else:  # The server would close the connection, which may serve another request by now.
                logs.logger.exception("A handler failed after its caller had been given a 504.")
        finally:
            current_deadline.reset(token)
            if answering := budget.close():
                await answering


def _log_lost_body(error: Exception) -> None:
    """The server would write a traceback for each, so callers that stall could fill the disk."""
    name = type(error).__name__
    message = f"A request's body broke off, and its handler raised {name}."
    logs.throttled(logging.WARNING, "body_incomplete", message, error=name)
