"""The budget layer: run each request under its `Budget`."""

import asyncio
import logging
import math

from onbudget.core import deadline
from onbudget.core.settings import RequestSettings
from onbudget.core.wire import INBOUND_DEADLINES, read_deadline
from onbudget.server.advice import for_budget
from onbudget.server.asgi import (
    VISIT,
    App,
    Receive,
    Scope,
    Send,
    Visit,
    has_body,
    send_problem,
)
from onbudget.server.budget import Budget
from onbudget.telemetry import logs


class BudgetLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app = app
        self._settings = settings
        self.has_cancel_points = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope[VISIT]
        if visit.outer is not None and visit.outer.budget is not None:
            visit.outer.budget.stand_down()
        own = visit.route.settings.budget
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

        visit.budget = budget = Budget(scope, receive, send, own, asked, self._settings.overrun)
        if self.has_cancel_points:
            budget.handler = None
        token = deadline.current.set(budget.deadline)
        try:
            if not budget.is_read and has_body(scope):
                await budget.secure_body()
            await self._app(scope, budget.receive, budget.send)
        except asyncio.CancelledError:
            if not budget.withdraw():
                raise
        except Exception as error:
            if budget.lost_its_body:
                _log_lost_body(error)
            elif not budget.expired:
                raise
            else:  # The server would close the connection, which may serve another request by now.
                logs.logger.exception("A handler failed after its caller had been given a 504.")
        finally:
            deadline.current.reset(token)
            if answering := budget.close():
                await answering


def _log_lost_body(error: Exception) -> None:
    """The server would write a traceback for each, so callers that stall could fill the disk."""
    if fields := logs.due(logging.WARNING, "body_incomplete", error=type(error).__name__):
        message = f"A request's body broke off, and its handler raised {fields['error']}."
        logs.write(logging.WARNING, message, fields)
