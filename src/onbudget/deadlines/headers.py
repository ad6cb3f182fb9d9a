"""The headers that carry a deadline from one service to the next."""

import math

DEADLINE_HEADER = "Request-Timeout-Ms"
INBOUND_DEADLINES = frozenset(
    {
        b"request-timeout-ms",
        b"grpc-timeout",
        b"connect-timeout-ms",
        b"x-envoy-expected-rq-timeout-ms",
    }
)
_GRPC_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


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
