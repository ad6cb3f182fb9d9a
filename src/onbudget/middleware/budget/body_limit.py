"""Read a body early without tripping Starlette's `max_body_size`.

When that limit is outside our middleware, it counts what we read. But the route, which may have a
higher limit, is not known until the app has routed the request.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from onbudget.middleware.asgi import Message, Receive, Scope, header

_LIMIT = "starlette.max_body_size"
_COUNTER = "starlette._body_limit_responder"
"""Private, but there is no public way to take back what it has counted."""


def may_refuse(scope: Scope) -> bool:
    """Whether reading the body before routing could end in a 413."""
    if (limit := scope.get(_LIMIT)) is None:
        return False
    if length := header(scope, b"content-length"):
        return not length.isdigit() or int(length[:20]) > limit
    return header(scope, b"transfer-encoding") is not None


@contextmanager
def suspended(scope: Scope) -> Iterator[None]:
    """For reading a whole body before the app runs. Give the app its body through `enforced`."""
    if (counter := scope.get(_COUNTER)) is None:
        yield
        return
    limit, counter.max_body_size = counter.max_body_size, math.inf
    try:
        yield
    finally:
        counter.max_body_size, counter.total_size = limit, 0


def enforced(scope: Scope, receive: Receive) -> Receive:
    """`receive`, counted against the limit that holds when the app reads."""
    if (counter := scope.get(_COUNTER)) is None:
        return receive

    from starlette.middleware.body_limit import RequestBodyLimitMiddleware

    async def counted() -> Message:
        message = await receive()
        counter.total_size += len(message.get("body", b""))
        # One of these inside another checks the count, and raises Starlette's own error.
        await RequestBodyLimitMiddleware(_nothing, counter.max_body_size)(scope, receive, _nothing)
        return message

    return counted


async def _nothing(*_: object) -> None:
    return
