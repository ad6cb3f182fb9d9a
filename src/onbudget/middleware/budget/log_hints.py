"""Hints for the log line of a 504, which name the setting that ended the request."""

import json

from onbudget.deadlines.scope import NEARLY_OVER, RequestDeadline
from onbudget.errors import Error, causes
from onbudget.http.paths import fold_ids
from onbudget.middleware.asgi import Scope
from onbudget.middleware.context import CONTEXT
from onbudget.middleware.paths import route_template

_SETTINGS = {
    "total": "total",
    "ladder": "timeouts",
    "headers": "header_timeout",
    "first_chunk": "first_chunk_timeout",
    "stall": "stall_timeout",
}


def with_waits(request: RequestDeadline, hint: str) -> str:
    """`hint`, after a sentence on where the request's time went."""
    return f"{request.waits.describe()} {hint}".lstrip() if request.waits else hint


def budget_hint(scope: Scope, *, shortened: bool) -> str:
    if shortened:
        return "Its caller set that limit, with a deadline header."
    route = scope[CONTEXT].route
    if route.settings.budget is not None:
        return f'To allow more, raise `budget` under [routes."{route.name}"].'
    path = route_template(scope, None) or fold_ids(scope["path"])
    for parameter, value in scope.get("path_params", {}).items():
        if "/" in str(value):  # A template has no converters, but a key needs this one.
            path = path.replace(f"{{{parameter}}}", f"{{{parameter}:path}}")
    name = json.dumps(route.name or f"{scope['method']} {path}")
    return f"To allow more, raise `budget` under [server], or set it under [routes.{name}]."


def error_hint(scope: Scope, error: BaseException) -> str:
    request: RequestDeadline = scope[CONTEXT].budget.deadline
    return with_waits(request, _setting_hint(scope, request, error))


def _setting_hint(scope: Scope, request: RequestDeadline, error: BaseException) -> str:
    limit = next((cause.limit for cause in causes(error) if isinstance(cause, Error)), None)
    if limit == "budget" and request.left() < NEARLY_OVER:
        return budget_hint(scope, shortened=request.shortened)
    if limit == "budget":
        return "A `deadline()` block in the handler ran out."
    if setting := _SETTINGS.get(limit or ""):
        return f"To give the call more time, raise `{setting}` in its policy."
    return "A dependency timed out."
