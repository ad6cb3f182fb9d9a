"""Turn an error of ours that the handler let go into 502, 503 or 504."""

import sys

from onbudget.core.deadline import RequestScope
from onbudget.core.errors import status_for
from onbudget.server.asgi import (
    DO_NOT_RETRY,
    VISIT,
    App,
    Header,
    Message,
    Receive,
    Scope,
    Send,
    Visit,
    send_problem,
)

# The details name no dependency: the caller has no business knowing our insides.
_PROBLEMS = {
    502: ("dependency_failed", "A call to a dependency failed."),
    503: ("dependency_unavailable", "A dependency cannot be called at the moment."),
    504: ("deadline", "The request ran out of time."),
}
_FRAMEWORKS = ("asgiref.", "django.", "flask.", "litestar.", "starlette.")


class FailureLayer:
    def __init__(self, app: App) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope[VISIT]
        started = False

        async def send_or_replace(message: Message) -> None:
            nonlocal started
            if not started and message["type"] == "http.response.start":
                started = True
                if message["status"] >= 500:
                    await _send_failure(scope, send, message)
                    return
            if visit.failed_with is None:
                await send(message)

        try:
            await self._app(scope, receive, send_or_replace)
        except Exception as error:
            status = status_for(error)
            if status is None or (started and visit.failed_with is None):
                raise
            if not started:
                await _answer(scope, send, status)


async def _send_failure(scope: Scope, send: Send, start: Message) -> None:
    request: RequestScope = scope[VISIT].budget.deadline
    if start["status"] == 500 and (status := _behind_the_500(request)):
        await _answer(scope, send, status)
    else:
        await send({**start, "headers": [*start.get("headers", ()), *_hint(request)]})


async def _answer(scope: Scope, send: Send, status: int) -> None:
    scope[VISIT].failed_with = status
    hint = _hint(scope[VISIT].budget.deadline)
    await send_problem(scope, send, status, *_PROBLEMS[status], headers=hint)


def _hint(request: RequestScope) -> list[Header]:
    spent = any(call.retries_spent() for call in tuple(request.troubled or ()))
    return [DO_NOT_RETRY] if spent else []


def _behind_the_500(request: RequestScope) -> int | None:
    """Our status, if a 500 is only the framework's way to report an error of ours.

    Some send it while they handle the error. Others catch the error first, and then the head of
    its traceback shows that the framework caught it, and not the handler.
    """
    if status := status_for(sys.exception()):
        return status
    for error in request.errors:
        caught = error.__traceback__
        if caught and caught.tb_frame.f_globals.get("__name__", "").startswith(_FRAMEWORKS):
            return status_for(error)
    return None
