"""Show a drill in a terminal."""

import math
from collections.abc import Iterator

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from onbudget.durations import format_duration
from onbudget.lab.drill import Drill, Finding
from onbudget.planner.confidence import CONFIDENCE
from onbudget.planner.report.plan import format_ladder
from onbudget.planner.slo import percent
from onbudget.terminal import table

BUSY = 0.02
"""A load generator that runs this late is short of CPU, and so is the client in its process."""

_STYLES = {"met": "green", "unproven": "yellow", "missed": "bold red"}


def progress_bar(console: Console) -> Progress:
    """It shows only on a terminal. It is redrawn rarely, to leave the CPU to what is measured."""
    return Progress(
        BarColumn(30),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=console,
        transient=True,
        refresh_per_second=5,
        disable=not console.is_terminal,
    )


def sections(drill: Drill) -> Iterator[RenderableType]:
    policy = drill.predicted.policy
    subject = f"The {'hedged ' if policy.hedge else ''}ladder {format_ladder(drill.predicted)}"
    outcome = f"missed {', '.join(drill.missed)}" if drill.missed else "passed"
    if not drill.predicted.lines:
        outcome = "had no SLO to meet"
    headline = f"{subject} {outcome} in a drill of {drill.calls:,} calls."
    yield Text(headline, "bold green" if drill.passed else "bold red")
    yield table(
        ["", ">SLO", ">Predicted", ">Measured", f"{percent(CONFIDENCE)} interval", ""],
        map(_row, drill.findings),
    )
    if any(finding.verdict == "unproven" for finding in drill.findings):
        yield Text(
            "Unproven: the prediction meets the SLO, but a part of the interval does not.\n"
            "That is not a miss. A longer --duration narrows the interval."
        )
    if drill.lateness > BUSY:
        yield Text(
            f"This machine was busy: 1% of calls started {format_duration(drill.lateness)} late "
            "or more.\nThat time is in the figures. Try a lower --rate."
        )


def _row(finding: Finding) -> list[str | Text]:
    name, wanted, predicted, (value, low, high), verdict = finding
    figure = {"success": percent, "attempts_per_call": "{:.3f}".format}.get(name, format_duration)
    interval = f"{figure(low)} to {figure(high)}" if high < math.inf else f"{figure(low)} or more"
    return [
        {"budget": "longest"}.get(name, name.replace("_", " ")),
        "" if wanted is None else figure(wanted),
        figure(predicted),
        figure(value),
        Text("" if name == "budget" else interval, "dim"),
        Text(verdict or "", _STYLES.get(verdict or "", "")),
    ]
