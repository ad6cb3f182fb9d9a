"""ASGI's types, and what our layers share about one request."""

import json
import logging
import math
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from functools import lru_cache
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, TypeAlias

from onbudget.core.alarms import alarms
from onbudget.core.attempt_record import fold_ids
from onbudget.server.templates import route_template
from onbudget.telemetry import logs

if TYPE_CHECKING:
    from onbudget.server.budget import Budget
    from onbudget.server.cors import Cors
    from onbudget.server.routes import Route

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]
Header: TypeAlias = tuple[bytes, bytes]

VISIT = "onbudget.visit"
DO_NOT_RETRY: Header = (b"x-should-retry", b"false")


class Visit:
    """One request on its way through the layers, at `scope[VISIT]`."""

    __slots__ = (
        "alarms",
        "arrived",
        "budget",
        "cors",
        "failed_with",
        "on_answer",
        "outer",
        "refusal",
        "route",
    )

    def __init__(self, route: "Route", outer: "Visit | None", cors: "Cors") -> None:
        self.route, self.cors = route, cors
        self.alarms = timers = alarms()
        self.arrived = timers.clock()
        self.outer = outer
        """Set when another of our middlewares has seen this request already."""
        self.budget: Budget | None = None
        self.on_answer: Callable[[Budget], None] | None = None
        """Called when the handler starts its response, or ends without one."""
        self.refusal: str | None = None
        """The `reason` of the problem that we answered with, if we did."""
        self.failed_with: int | None = None
        """Our status for an error that the handler let go. It may have done part of its work."""


async def discard(message: Message) -> None:
    """The `send` of a handler whose caller has had another answer."""


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return None


def has_body(scope: Scope) -> bool:
    length = header(scope, b"content-length")
    return length != b"0" if length else header(scope, b"transfer-encoding") is not None


def is_event_stream(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"text/event-stream")


def forbid_retry(headers: Iterable[Header]) -> list[Header]:
    """The headers of a response, saying "do not retry" and nothing to the contrary."""
    hints = (DO_NOT_RETRY[0], b"retry-after", b"retry-after-ms")
    return [*(field for field in headers if field[0].lower() not in hints), DO_NOT_RETRY]


@lru_cache(maxsize=128)  # In an overload, refusing is most of the work.
def problem_body(status: int, reason: str, detail: str) -> bytes:
    problem = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status}
    return json.dumps(problem | {"detail": detail, "reason": reason}).encode()


async def send_problem(
    scope: Scope,
    send: Send,
    status: int,
    reason: str,
    detail: str,
    *,
    retry_after: float | None = None,
    headers: Iterable[Header] = (),
    advice: str = "",
) -> None:
    """Answer with an RFC 9457 problem. `reason` is one fixed word for programs and metrics.
    `advice` is for the log alone."""
    if visit := scope.get(VISIT):
        visit.refusal = reason
        level = logging.WARNING if status >= 500 else logging.INFO
        if reason == "store_unavailable":  # The store has written one line, with the cause.
            level = logging.DEBUG
        route = route_template(scope, visit.route.name)
        if fields := logs.due(level, "refused", reason=reason, status=status, route=route):
            request = f"{scope.get('method', 'GET')} {route or fold_ids(scope['path'])}"
            request = request if request.isprintable() else ascii(request)
            logs.write(level, f"Answered {status} on {request}: {detail} {advice}".strip(), fields)
        if scope["type"] == "http":
            headers = [*headers, *await visit.cors.headers_for(scope)]
    body = problem_body(status, reason, detail)
    head = [
        (b"content-type", b"application/problem+json"),
        (b"content-length", b"%d" % len(body)),
        *headers,
    ]
    if retry_after is None and status in (429, 503):
        retry_after = 1.0
    if retry_after is not None:
        # Retry-After has whole seconds, which is longer than most budgets.
        head.append((b"retry-after", b"%d" % max(math.ceil(retry_after), 1)))
        head.append((b"retry-after-ms", b"%d" % math.ceil(retry_after * 1000)))
    if DO_NOT_RETRY in head:
        head = forbid_retry(head)
    kind = "http.response"
    if scope["type"] == "websocket":
        kind = "websocket.http.response"
        if kind not in (scope.get("extensions") or ()):
            await send({"type": "websocket.close", "code": 1013})  # The server answers 403.
            return
    await send({"type": f"{kind}.start", "status": status, "headers": head})
    await send({"type": f"{kind}.body", "body": body})
