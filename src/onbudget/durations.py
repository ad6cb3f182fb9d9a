"""Check, parse and format durations."""

import math
import re
from datetime import timedelta
from typing import Annotated, TypeAlias

from onbudget.errors import ConfigError

Duration: TypeAlias = float | timedelta
Seconds: TypeAlias = Annotated[float, "seconds"]
"""The type of a setting that has a unit in a file, and is stored as seconds."""

_UNITS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}
_WRITTEN = re.compile(r"(\d{1,12}(?:\.\d*)?|\.\d+)\s*([a-zµ]*)")


def to_seconds(value: object, name: str, *, zero: bool = True) -> float:
    """Check a duration that a program passed as the argument `name`."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ConfigError(f"{name} = {value!r} is not a duration. Give seconds or a timedelta.")
    if value < 0 or (value == 0 and not zero):
        raise ConfigError(f"{name} = {value!r} must be {'at least' if zero else 'above'} zero.")
    return float(value)


def parse_duration(value: object, name: str) -> float:
    """Convert text such as "800ms" to seconds. `name` is the setting, for error messages."""
    match = _WRITTEN.fullmatch(str(value).strip())
    if match and match[2] in _UNITS:
        return round(float(match[1]) * _UNITS[match[2]], 9)
    if match and not match[2]:
        if float(match[1]) == 0:
            return 0.0
        likely = "ms" if float(match[1]) >= 20 else "s"
        raise ConfigError(f'{name} = {match[1]} has no unit. Write it: "{match[1]}{likely}".')
    raise ConfigError(
        f"{name} = {value!r} is not a duration. "
        'Write a number and one of us, ms, s, m or h, such as "800ms" or "1.5s".'
    )


def format_duration(seconds: float) -> str:
    """Format seconds as, for example, "284 ms" or "2.5 s"."""
    if math.isinf(seconds):
        return "unlimited"
    if seconds < 1:
        return f"{round(seconds * 1000, 0 if seconds >= 0.01 else 1):g} ms"
    return f"{round(seconds, 3):g} s"
