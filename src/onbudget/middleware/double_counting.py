"""Decide who counts a request in OpenTelemetry: the app's own instrumentation, or we."""

from onbudget.middleware.asgi import Message, Scope
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.idempotency.layer import REPLAYED
from onbudget.telemetry.instrumentations import server_meters

_AFTER_THE_APP_BEGAN = (None, "deadline", "dependency_failed", "dependency_unavailable")
"""Every other reason for a refusal keeps the request from the app."""
_DJANGO = "opentelemetry.instrumentation.django"


class Counting:
    """What one of our middlewares has seen of the instrumentation around one request."""

    __slots__ = ("_in_fastapi", "_in_span", "_replayed", "inner_verdict")

    def __init__(self, in_fastapi: bool, in_span: bool) -> None:
        self._in_fastapi, self._in_span, self._replayed = in_fastapi, in_span, False
        self.inner_verdict: bool | None = None
        """What a middleware of ours further in has found. It has seen more of the request."""

    def note_response(self, scope: Scope, start: Message) -> None:
        headers = start.get("headers")
        # By identity: the app may pass on the same header from one of its dependencies.
        self._replayed = isinstance(headers, list) and any(field is REPLAYED for field in headers)

    def by_the_app(self, scope: Scope) -> bool:
        meters = server_meters()
        by_fastapi, by_others = "fastapi" in meters, bool(meters - {"fastapi"})
        if (self._in_fastapi and by_fastapi) or (self._in_span and by_others):
            return True  # It is outside us, so it sees our refusals too.
        if self.inner_verdict is not None:
            return self.inner_verdict
        context: RequestContext = scope[CONTEXT]
        if context.budget is None or self._replayed or context.refusal not in _AFTER_THE_APP_BEGAN:
            return False
        if _DJANGO in meters and context.budget.status is None:
            return False  # Django's counts only responses, and a cancelled view has none.
        # FastAPI may be only one of the apps that are mounted. It leaves this key on its requests.
        return by_others or (by_fastapi and "fastapi_middleware_astack" in scope)
