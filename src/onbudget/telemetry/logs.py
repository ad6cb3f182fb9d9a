"""Our logger, and throttling that keeps an outage from flooding the log."""

import logging
from collections.abc import Callable
from typing import Any

from onbudget.deadlines.timers import clock

QUIET_FOR = 10.0
MAX_KINDS = 256

logger = logging.getLogger("onbudget")

_kinds: dict[tuple[object, ...], tuple[float, int]] = {}
"""For each kind of record, when it was last written and how many were left out since."""


def throttled(
    level: int,
    event: str,
    message: str | Callable[[], str],
    *,
    to: logging.Logger = logger,
    cause: BaseException | None = None,
    **fields: Any,
) -> None:
    """Write a record, unless one with the same `event` and `fields` was written a moment ago.

    Pass a function as `message` if the text is costly to build. `cause` adds its traceback.
    """
    if not to.isEnabledFor(level):
        return
    kind, now = (event, *fields.values()), clock()()
    written, suppressed = _kinds.get(kind, (now - QUIET_FOR, 0))
    if 0 <= now - written < QUIET_FOR - 1e-6:
        _kinds[kind] = written, suppressed + 1
        return
    if len(_kinds) >= MAX_KINDS:
        _kinds.clear()
    _kinds[kind] = now, 0
    text = message if isinstance(message, str) else message()
    more = f" (and {suppressed} like it)" if suppressed else ""
    extra = {"event": event, "suppressed": suppressed, **fields}
    to.log(level, "%s%s", text, more, exc_info=cause, extra=extra)


def reset_throttling() -> None:
    """Forget which records were written, so that the next one of each kind is written."""
    _kinds.clear()
