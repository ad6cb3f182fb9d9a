"""The attempt log of our own client. Each call's attempts share a key."""

from collections.abc import Iterator
from itertools import count

import msgspec

from onbudget.client.log_format import MARKER, VERSION, CallRecord
from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.json_stream import records
from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import ANSWERED, CUT, FAILED, LEFT, Row

NAME = "attempt log"

_OUTCOMES = {"answered": ANSWERED, "failed": FAILED, "cut": CUT, "left": LEFT}
_calls = count()  # Shared, so that the calls of two files never have one key.


def recognises(source: Source) -> bool:
    return table_of(source).has(MARKER)


def rows(source: Source) -> Iterator[Row]:
    for record in records(source):
        if (version := record.get(MARKER, VERSION)) != VERSION:
            raise ConfigError(
                f"this attempt log has version {version!r:.20}, and we read {VERSION}. "
                "Plan with the release of onbudget that wrote it."
            )
        try:
            call = msgspec.convert(record, CallRecord)
        except msgspec.ValidationError:
            source.skip("not a call")
            continue
        key, url = str(next(_calls)), f"//{call['host']}{call['route']}"
        for attempt in call["attempts"]:
            if attempt["ending"] == "unsent":
                source.skip("never sent, for want of a free connection")
                continue
            outcome, status = _OUTCOMES[attempt["ending"]], attempt["status"]
            if outcome in (ANSWERED, FAILED) and status:
                # As in every log, a 429 is no failure, and a 501 is one though it is not retried.
                outcome = (
                    FAILED if status >= 500 or (outcome == FAILED and status < 400) else ANSWERED
                )
            yield Row(attempt["duration_ms"], outcome, call["time"], call["method"], url, key)
