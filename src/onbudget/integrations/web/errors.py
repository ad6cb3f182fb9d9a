"""Keep a cut a `DeadlineExceeded`, while each layer above the socket wraps it in its own error."""

import sys
from collections.abc import Callable

from onbudget.deadlines.waits import deadline_error
from onbudget.errors import DeadlineExceeded

_MARK = "_ends_http_call"
"""Our own clients raise `DeadlineExceeded` too, and their errors are not translated."""


def cut_like(native: Exception | None, message: str) -> DeadlineExceeded:
    """A `DeadlineExceeded` with the class and the attributes of the library's `native` error."""
    if native is None:
        error = DeadlineExceeded(message)
    else:
        kind: type = type(native)
        error = deadline_error(kind)(message)
        vars(error).update(vars(native))
    vars(error)[_MARK] = True
    return error


class translating:
    """If one of the library's `errors` leaves the block because of a cut, raise in its place a
    `DeadlineExceeded` that resembles `native(cut)`."""

    def __init__(
        self, errors: type[Exception], native: Callable[[DeadlineExceeded], Exception]
    ) -> None:
        self._errors, self._native = errors, native

    def __enter__(self) -> None:
        self._earlier = sys.exception()  # A clean-up call may run while a cut is being handled.

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        earlier, self._earlier = self._earlier, None
        if error is None or isinstance(error, self._errors) == isinstance(error, DeadlineExceeded):
            return  # It is neither the library's nor ours, or it is both already.
        if cut := _first_cut(error, earlier):
            raise cut_like(self._native(cut), cut.args[0]) from cut


def _first_cut(
    error: BaseException | None, earlier: BaseException | None
) -> DeadlineExceeded | None:
    cut, seen = None, {id(earlier)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if isinstance(error, DeadlineExceeded) and _MARK in vars(error):
            cut = error
        error = error.__cause__ or error.__context__
    return cut
