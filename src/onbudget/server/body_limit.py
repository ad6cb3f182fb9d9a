"""Read a body early without tripping Starlette's `max_body_size`.

When that limit is outside our middleware, it counts what we read. But the route, which may have a
higher limit, is not known until the app has routed the request.
"""

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from onbudget.server.asgi import Scope, header

_LIMIT = "starlette.max_body_size"


def may_refuse(scope: Scope) -> bool:
    """Whether reading the body before routing could end in a 413."""
    if (limit := scope.get(_LIMIT)) is None:
        return False
    if length := header(scope, b"content-length"):
        return not length.isdigit() or int(length[:20]) > limit
    return header(scope, b"transfer-encoding") is not None


@asynccontextmanager
async def lifted(scope: Scope) -> AsyncIterator[None]:
    """For reading a whole body before the app runs. Call `enforce` when the app asks for it."""
    if (limit := scope.get(_LIMIT)) is None:
        yield
        return
    from starlette.exceptions import HTTPException

    await _set(scope, math.inf)
    try:
        yield
    finally:
        with suppress(HTTPException):  # It is too large unless the route allows more.
            await _set(scope, limit)


async def enforce(scope: Scope) -> None:
    """Raises Starlette's own error if more was read than the route allows."""
    if (limit := scope.get(_LIMIT)) is not None:
        await _set(scope, limit)


async def _set(scope: Scope, limit: Any) -> None:
    """One of these middlewares inside another changes the limit, as a route's own does."""
    from starlette.middleware.body_limit import RequestBodyLimitMiddleware

    await RequestBodyLimitMiddleware(_nothing, limit)(scope, _nothing, _nothing)


async def _nothing(*_: object) -> Any:
    return None
