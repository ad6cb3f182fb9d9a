"""What every reader yields, and how a status, a time and a duration are read into it."""

import math
import re
import unicodedata
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from onbudget.errors import ConfigError

ANSWERED, FAILED, CUT, LEFT = range(4)
"""How a request ended. CUT is a failure by timeout, and LEFT means that its caller went away.
After those two the duration is only a lower bound."""

UNITS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3}
"""In milliseconds."""


class Row(NamedTuple):
    ms: float
    """NaN if the record has no duration."""
    outcome: int = ANSWERED
    time: float = math.nan
    method: str = ""
    url: str = ""
    """Or a label, which names a route but no one request."""
    key: str = ""
    """What ties the repeats of one request together, if not its method and URL."""
    weight: float = 1


def as_label(name: object) -> str:
    """For `Row.url`. The space keeps it from passing for a URL, however much it looks like one."""
    return f" {name}"


def outcome_of(status: Any, error: Any = "") -> int:
    """A failure is a 5xx or no response. `error` tells a timeout from a broken connection."""
    outcome = _by_status(str(status))
    return CUT if error and outcome == FAILED and _TIMEOUT.search(str(error)) else outcome


_TIMEOUT = re.compile(r"time[d_ -]*out|deadline", re.IGNORECASE)
_CODE = re.compile(r"\s*(?:HTTP\S*+ )?([1-9])(\d\d|xx)\b", re.IGNORECASE)
_GOOD = re.compile(r"\s*(ok|success(ful)?|succeeded|pass(ed)?|true|completed?|done)\W*", re.I)


@lru_cache(maxsize=1024)
def _by_status(status: str) -> int:
    if not (code := _CODE.match(status)):
        return ANSWERED if _GOOD.fullmatch(status) else CUT if _TIMEOUT.search(status) else FAILED
    # nginx logs 499 and a load balancer 460 when the caller hangs up. 524 is Cloudflare's 504.
    special = {"499": LEFT, "460": LEFT, "504": CUT, "524": CUT}
    return special.get(code[1] + code[2], FAILED if code[1] >= "5" else ANSWERED)


_MINUTES = re.compile(r"(?:(\d+)h)?(\d+)m([\d.]+s)")
"""As Go writes a duration of a minute or more."""
_WITH_UNIT = re.compile(r"(.*\d)\s*(ns|us|[µμ]s|ms|s)")
_GROUPED = re.compile(r"[1-9]\d{0,2}((,\d{3})+\.\d+|(,\d{3}){2,}|(\s\d{3})+([.,]\d+)?)")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}(,\d{3}|(\.\d{3})+,\d+|(\.\d{3}){2,})")


def states_unit(cell: Any) -> bool:
    return bool(_WITH_UNIT.fullmatch(str(cell).strip()))


def duration_of(cell: Any, unit: float = 1.0) -> float:
    """Milliseconds, or NaN. A cell such as "1.5 s" overrides `unit`."""
    try:
        return float(cell) * unit
    except (ValueError, TypeError, OverflowError):
        text = unicodedata.normalize("NFKC", str(cell).strip()[:64])
    if long := _MINUTES.fullmatch(text):
        return (int(long[1] or 0) * 60 + int(long[2])) * 60_000 + duration_of(long[3])
    if stated := _WITH_UNIT.fullmatch(text):
        text, unit = stated[1], UNITS.get(stated[2], UNITS["us"])
    if _AMBIGUOUS.fullmatch(text):
        raise ConfigError(
            f"the duration {text!r} may hold a thousands separator or a decimal one. "
            "Save the file with plain numbers, such as 1234.5."
        )
    if _GROUPED.fullmatch(text):
        text = "".join(text.split()) if re.search(r"\s", text) else text.replace(",", "")
    try:
        return float(text.replace(",", ".")) * unit
    except ValueError:
        return math.nan


@lru_cache(maxsize=16)
def time_of(stamp: str) -> float:
    """Seconds since 1970, or NaN. Times serve only to put the rows in order."""
    try:
        if stamp[4:5] == "-":
            moment = datetime.fromisoformat(stamp.strip())
            return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
        if stamp[2:3] == "/":
            return datetime.fromisoformat(
                _day(stamp[:11]) + stamp[12:] + "Z" * (" " not in stamp)
            ).timestamp()
        number = float(stamp)
    except ValueError:
        return math.nan
    while 1e11 < number < math.inf:  # Milliseconds, microseconds or nanoseconds.
        number /= 1000
    return number


@lru_cache(maxsize=16)
def _day(written: str) -> str:
    """Such as 07/Feb/2020. Not by strptime, whose names of months follow the locale."""
    month = "JanFebMarAprMayJunJulAugSepOctNovDec".index(written[3:6]) // 3 + 1
    return f"{written[7:]}-{month:02}-{written[:2]}T"
