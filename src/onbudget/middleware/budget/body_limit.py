"""Read a body early without triggering Starlette's `max_body_size`.

When that limit is outside our middleware, it counts what we read. But the route, which may have a
higher limit, is not known until the app has routed the request.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onbudget.middleware.asgi import Message, Receive, Scope, header
from onbudget.private_names import require

_LIMIT = "starlette.max_body_size"
_COUNTER = "starlette._body_limit_responder"
"""It is private, but there is no public way to undo what it has counted."""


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
    if _LIMIT not in scope:
        yield
        return
    counter: Any = scope.get(_COUNTER)
    require("starlette", (counter, "max_body_size total_size"))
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
        # A nested limit checks the count, and raises Starlette's own error.
        await RequestBodyLimitMiddleware(_nothing, counter.max_body_size)(scope, receive, _nothing)
        return message

    return counted


async def _nothing(*_: object) -> None:
    return
