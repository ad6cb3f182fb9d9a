"""hey's `-o csv`, in seconds. hey writes no row for a request that got no response."""

from collections.abc import Iterator

from onbudget.planner.logs.parsing.log_file import Source
from onbudget.planner.logs.parsing.records import table_of
from onbudget.planner.logs.parsing.row import UNITS, Row, duration_of, outcome_of, time_of

NAME = "hey"


def recognises(source: Source) -> bool:
    return table_of(source).has("response-time", "DNS+dialup")


def rows(source: Source) -> Iterator[Row]:
    table = table_of(source)
    column = table.chosen("column") or "response-time"
    unit = UNITS[source.reading.option("unit") or "s"]
    coded = table.has("status-code")
    for took, status, offset in table.select(column, "status-code", "offset"):
        yield Row(
            duration_of(took, unit), outcome_of(status if coded else 200), time_of(str(offset))
        )
