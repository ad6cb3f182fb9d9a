"""Logs that say why, and do not flood in an outage."""

import logging
from typing import Any

from onbudget.core.alarms import clock

QUIET_FOR = 10.0
MAX_KINDS = 256

logger = logging.getLogger("onbudget")
_kinds: dict[tuple[object, ...], tuple[float, int]] = {}


def due(level: int, event: str, **fields: Any) -> dict[str, Any] | None:
    """The fields for a record, or `None` if one like it was written a moment ago.

    Each record is preceded by `suppressed` others that were not written.
    """
    if not logger.isEnabledFor(level):
        return None
    kind, now = (event, *fields.values()), clock()()
    written, suppressed = _kinds.get(kind, (now - QUIET_FOR, 0))
    if 0 <= now - written < QUIET_FOR - 1e-6:
        _kinds[kind] = written, suppressed + 1
        return None
    if len(_kinds) >= MAX_KINDS:
        _kinds.clear()
    _kinds[kind] = now, 0
    return {"event": event, "suppressed": suppressed, **fields}


def write(level: int, message: str, fields: dict[str, Any]) -> None:
    more = f" (and {fields['suppressed']} like it)" if fields["suppressed"] else ""
    logger.log(level, "%s%s", message, more, extra=fields)
