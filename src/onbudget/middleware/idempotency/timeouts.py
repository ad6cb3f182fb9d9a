"""Tell whether a handler failed because it stopped waiting for something.

A cancellation ends a wait, and not the work. A thread or a database may still go on to commit.
"""

import asyncio

_SWALLOWED = "No response returned."
"""The only trace of a cancelled handler that Starlette's `BaseHTTPMiddleware` leaves."""


def stopped_waiting(*errors: BaseException | None) -> bool:
    """Whether a cancellation or a timeout is among these errors, or led to one of them."""
    todo, seen = list(errors), set()
    while todo:
        if (error := todo.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        interrupted = isinstance(error.__cause__, asyncio.CancelledError)
        if isinstance(error, BaseExceptionGroup):
            todo += error.exceptions
        elif hasattr(error, "onbudget_status") and not interrupted:
            continue  # One of our calls ended by its own limits, which cancel nothing else.
        elif isinstance(error, asyncio.CancelledError | TimeoutError) or (
            type(error) is RuntimeError and str(error) == _SWALLOWED
        ):
            return True
        todo += (error.__cause__, error.__context__)
    return False
