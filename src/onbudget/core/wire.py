"""What HTTP's methods, statuses and headers mean to the rules, for client and server alike."""

import math
import re
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeAlias

from onbudget.core.attempt import Failure

Header: TypeAlias = Callable[[str], str | None]
"""Looks up one header of a response."""

DEADLINE_HEADER = "Request-Timeout-Ms"
KEY_HEADER = "Idempotency-Key"
KEY_NAME = KEY_HEADER.lower().encode()

READS = frozenset({"GET", "HEAD", "OPTIONS"})
SAFE = READS | {"QUERY"}
REPEATABLE = SAFE | {"PUT", "DELETE"}

INBOUND_DEADLINES = frozenset(
    {
        b"request-timeout-ms",
        b"grpc-timeout",
        b"connect-timeout-ms",
        b"x-envoy-expected-rq-timeout-ms",
    }
)
_RETRY_HINTS = ("x-should-retry", "stripe-should-retry")
_GRPC_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")


def retried_status(status: int) -> bool:
    """501 and 505 say that the request itself can never work."""
    return status in (408, 429) or (500 <= status < 600 and status not in (501, 505))


def judge_response(
    status: int, header: Header, *, keyed: bool, sent_before: bool, wall_time: float
) -> Failure | None:
    """The failure that a response of 400 or above stands for, or `None` if it is the answer.

    `sent_before` means that another attempt of the call may have reached the dependency.
    """
    hints = {(header(name) or "").strip().lower() for name in _RETRY_HINTS}
    final, wait = "false" in hints, retry_after(header, wall_time)
    # The IETF draft and Stripe answer a repeat with a bare 409 while the first is running.
    key_in_use = (
        status == 409
        and keyed
        and (sent_before or wait is not None)
        and not (final or header("idempotent-replayed"))
    )
    invited = not final and ("true" in hints or (status == 429 and wait is not None))
    if not (retried_status(status) or key_in_use or invited):
        return None
    return Failure(
        f"status {status}",
        retry_after=wait or 0.0,
        final=final,
        counts=status >= 500,
        invited=invited,
        key_in_use=key_in_use,
    )


def retry_after(header: Header, wall_time: float) -> float | None:
    """The wait that a response asks for, or `None` if it names no time that we can read."""
    if _NUMBER.fullmatch(precise := (header("retry-after-ms") or "").strip()):
        return float(precise) / 1000
    if _NUMBER.fullmatch(value := (header("retry-after") or "").strip()):
        return float(value)
    try:
        date = parsedate_to_datetime(value)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - wall_time, 0.0)
    except (ValueError, OverflowError):
        return None


def write_deadline(seconds: float) -> str:
    """Rounded down, so that no hop believes that it has more time than its caller."""
    return str(max(math.floor(seconds * 1000 + 1e-6), 0))


def read_deadline(name: bytes, value: bytes) -> float:
    """The seconds that one of `INBOUND_DEADLINES` allows. A malformed one sets no limit."""
    if name == b"grpc-timeout":
        digits, unit, most = value[:-1], _GRPC_UNITS.get(value[-1:]), 8
    else:
        digits, unit, most = value, 1e-3, 10
    if unit is None or len(digits) > most or not digits.isdigit():
        return math.inf
    if name == b"x-envoy-expected-rq-timeout-ms" and int(digits) == 0:
        return math.inf  # For Envoy alone, zero means no limit.
    return int(digits) * unit
