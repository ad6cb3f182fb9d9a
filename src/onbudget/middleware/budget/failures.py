"""Turn a failed call that the handler let go into 502, 503 or 504."""

import sys
import time

from onbudget.deadlines.scope import RequestDeadline, request_deadline
from onbudget.errors import causes, response_behind, status_for
from onbudget.http.semantics import retry_after
from onbudget.middleware.asgi import App, Message, Receive, Scope, Send
from onbudget.middleware.budget.log_hints import for_error
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import DO_NOT_RETRY, forbid_retry, send_problem
from onbudget.retries.nesting import InnerCalls, request_calls

# The details name no dependency: the caller has no business knowing our insides.
_PROBLEMS = {
    502: ("dependency_failed", "A call to a dependency failed."),
    503: ("dependency_unavailable", "A dependency cannot be called at the moment."),
    504: ("deadline", "The request ran out of time."),
}
LONGEST_RETRY_AFTER = 86400.0
_FRAMEWORKS = ("asgiref.", "django.", "flask.", "litestar.", "starlette.")


class FailureLayer:
    def __init__(self, app: App) -> None:
        self._app = app
        _listen_to_frameworks()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context: RequestContext = scope[CONTEXT]
        started, calls = False, InnerCalls()
        token = request_calls.set(calls)

        async def send_or_replace(message: Message) -> None:
            nonlocal started
            if not started and message["type"] == "http.response.start":
                started = True
                if message["status"] >= 500:
                    await _send_failure(scope, send, message, calls)
                    return
            if context.failed_with is None:
                await send(message)

        try:
            await self._app(scope, receive, context.cors.learning(scope, send_or_replace))
        except Exception as error:
            if status_for(error) is None or (started and context.failed_with is None):
                raise
            if not started:
                await _answer(scope, send, error, calls)
        finally:
            request_calls.reset(token)


async def _send_failure(scope: Scope, send: Send, start: Message, calls: InnerCalls) -> None:
    request: RequestDeadline = scope[CONTEXT].budget.deadline
    if start["status"] == 500 and (error := _behind_the_500(request)):
        await _answer(scope, send, error, calls)
    elif calls.retries_spent():
        await send({**start, "headers": forbid_retry(start.get("headers", ()))})
    else:
        await send(start)


async def _answer(scope: Scope, send: Send, error: BaseException, calls: InnerCalls) -> None:
    scope[CONTEXT].failed_with = status = status_for(error)
    assert status is not None
    response = next(filter(None, map(response_behind, causes(error))), None)
    wait = retry_after(response[1].get, time.time()) if response and status == 503 else None
    hint = [DO_NOT_RETRY] if calls.retries_spent() else []
    wait = None if wait is None else min(wait, LONGEST_RETRY_AFTER)
    advice = for_error(scope, error) if status == 504 else ""
    reason, detail = _PROBLEMS[status]
    await send_problem(
        scope, send, status, reason, detail, retry_after=wait, headers=hint, advice=advice
    )


def _behind_the_500(request: RequestDeadline) -> BaseException | None:
    """The failed call, if a 500 is only the framework's way to report one.

    Some send it while they handle the error, and some announce the error with a signal. If the
    app has a handler for all errors, the head of the traceback shows that the framework caught it.
    """
    for error in (sys.exception(), request.unhandled):
        # An `HTTPException(500)` is the app's own choice, whatever led to it.
        if status_for(error) and getattr(error, "status_code", None) != 500:
            return error
    for error in request.errors:
        caught = error.__traceback__
        if caught and caught.tb_frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            return error if status_for(error) else None
    return None


def _listen_to_frameworks() -> None:
    """An app's framework is loaded by the time that the app is wrapped. We load none ourselves."""
    for module in ("django.core.signals", "flask.signals", "quart.signals"):
        if signals := sys.modules.get(module):
            signals.got_request_exception.connect(_note_unhandled)


def _note_unhandled(sender: object, exception: BaseException | None = None, **_: object) -> None:
    if request := request_deadline():
        request.unhandled = exception or sys.exception()
