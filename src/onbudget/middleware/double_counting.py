"""Find out whether the app's OpenTelemetry instrumentation counts a request. If so, we do not."""

from onbudget.middleware.asgi import Message, Scope
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.idempotency.layer import REPLAYED
from onbudget.telemetry.instrumentations import server_meters

_AFTER_THE_APP_BEGAN = (None, "deadline", "dependency_failed", "dependency_unavailable")
"""Every other reason for a refusal keeps the request from the app."""
_DJANGO = "opentelemetry.instrumentation.django"


class AppInstrumentation:
    """What one of our middlewares has seen of the instrumentation around one request."""

    def __init__(self, in_fastapi: bool, in_span: bool) -> None:
        self._in_fastapi, self._in_span, self._replayed = in_fastapi, in_span, False
        self.inner_result: bool | None = None
        """The answer of an inner middleware of ours, which has seen more of the request."""

    def record_response(self, start: Message) -> None:
        headers = start.get("headers")
        # Compared by identity, because the app may pass on the same header from a dependency.
        self._replayed = isinstance(headers, list) and any(field is REPLAYED for field in headers)

    def counts_request(self, scope: Scope) -> bool:
        meters = server_meters()
        by_fastapi, by_others = "fastapi" in meters, bool(meters - {"fastapi"})
        if (self._in_fastapi and by_fastapi) or (self._in_span and by_others):
            return True  # It is outside us, so it sees our refusals too.
        if self.inner_result is not None:
            return self.inner_result
        context: RequestContext = scope[CONTEXT]
        if context.budget is None or self._replayed or context.refusal not in _AFTER_THE_APP_BEGAN:
            return False
        if _DJANGO in meters and context.budget.status is None:
            return False  # Django's counts only responses, and a cancelled view has none.
        # FastAPI may be only one of the apps that are mounted. It leaves this key on its requests.
        return by_others or (by_fastapi and "fastapi_middleware_astack" in scope)
