"""What HTTP's methods, statuses and headers mean to the rules, for client and server alike."""

import math
import re
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime

from onbudget.core.attempt import Failure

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
_GRPC_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")


def retried_status(status: int) -> bool:
    """501 and 505 say that the request itself can never work."""
    return status == 429 or (500 <= status < 600 and status not in (501, 505))


def judge_response(
    status: int, header: Callable[[str], str | None], *, keyed: bool, wall_time: float
) -> Failure | None:
    """The failure that a response stands for, or `None` if it is the call's answer."""
    still_running = status == 409 and keyed and header("retry-after") is not None
    if not (retried_status(status) or still_running):
        return None
    return Failure(
        f"status {status}",
        retry_after=retry_after(header, wall_time),
        final=(header("x-should-retry") or "").strip().lower() == "false",
        counts=status >= 500,
    )


def retry_after(header: Callable[[str], str | None], wall_time: float) -> float:
    """The wait that a response asks for. Nonsense, or a date in the past, asks for none."""
    if _NUMBER.fullmatch(precise := (header("retry-after-ms") or "").strip()):
        return float(precise) / 1000
    if _NUMBER.fullmatch(value := (header("retry-after") or "").strip()):
        return float(value)
    try:
        date = parsedate_to_datetime(value)
        return max(date.replace(tzinfo=date.tzinfo or UTC).timestamp() - wall_time, 0.0)
    except (ValueError, OverflowError):
        return 0.0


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
