"""Answer with 502, 503 or 504 when a call has failed and the handler has not caught the error."""

import sys
import time

from onbudget.errors import causes, response_behind, status_for
from onbudget.http.semantics import retry_after
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send, discard
from onbudget.middleware.budget.handler_task import send_empty_response
from onbudget.middleware.budget.log_hints import error_hint
from onbudget.middleware.budget.uncaught import RequestCalls, hook_frameworks
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import DO_NOT_RETRY, forbid_retry, send_problem
from onbudget.retries.nesting import request_calls

# The details name no dependency, because callers should not learn how the service is built.
_PROBLEMS = {
    502: ("dependency_failed", "A call to a dependency failed."),
    503: ("dependency_unavailable", "A dependency cannot be called at the moment."),
    504: ("deadline", "The request ran out of time."),
}
MAX_RETRY_AFTER = 86400.0


class FailureLayer:
    def __init__(self, app: App) -> None:
        self._app = app
        hook_frameworks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[CONTEXT]
        if context.has_origin:
            send = context.cors.recording(scope, context.route.name, send)
        response = _Response(scope, send)
        token = request_calls.set(response)
        try:
            await self._app(scope, receive, response.send)
        except Exception as error:
            if status_for(error) is None or (response.started and context.failed_with is None):
                raise
            if not response.started:
                await response.replace(error)
        finally:
            request_calls.reset(token)


class _Response(RequestCalls):
    """The app's response, together with the calls that may change it."""

    def __init__(self, scope: Scope, send: Send) -> None:
        RequestCalls.__init__(self)
        self._scope, self._send, self.started = scope, send, False

    async def send(self, message: Message) -> None:
        """It must be a coroutine function, because WSGI adapters call it in a thread."""
        if not self.started and message["type"] == "http.response.start":
            self.started = True
            if message["status"] == 500 and (error := self._failed_call()):
                await self.replace(error)
            elif message["status"] >= 500 and self.retries_spent():
                message = {**message, "headers": forbid_retry(message.get("headers", ()))}
        await self._send(message)

    def _failed_call(self) -> BaseException | None:
        """The error of a failed call, if the 500 is only the framework's way to report it."""
        for error in (sys.exception(), self.uncaught):
            # An `HTTPException(500)` or an `abort(500)` is the app's choice, whatever caused it.
            chosen = getattr(error, "status_code", getattr(error, "code", None)) == 500
            if status_for(error) and not chosen:
                return error
        return None

    async def replace(self, error: BaseException) -> None:
        scope, send, self._send = self._scope, self._send, discard
        scope[CONTEXT].failed_with = status = status_for(error)
        assert status is not None
        budget = scope[CONTEXT].budget
        if status == 504 and budget is not None and budget.was_abandoned:
            await send_empty_response(send, 499)
            return
        response = next(filter(None, map(response_behind, causes(error))), None)
        wait = retry_after(response[1].get, time.time()) if response and status == 503 else None
        wait = None if wait is None else min(wait, MAX_RETRY_AFTER)
        headers = [DO_NOT_RETRY] if self.retries_spent() else []
        hint = error_hint(scope, error) if status == 504 else ""
        problem = status, *_PROBLEMS[status]
        await send_problem(scope, send, *problem, retry_after=wait, headers=headers, hint=hint)
