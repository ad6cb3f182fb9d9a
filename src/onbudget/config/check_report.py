"""Show the findings of `onbudget check`, as JSON or for a terminal with a timeline of each call."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from onbudget.config.check import Section
from onbudget.durations import format_duration
from onbudget.terminal import table

_WIDTH = 48
_STYLES = {"ok": "green", "warning": "yellow", "fail": "bold red"}


def as_json(section: Section) -> dict[str, Any]:
    def ms(seconds: float) -> float | None:
        return round(seconds * 1000, 3) if seconds < math.inf else None

    return {
        "place": section.place,
        "findings": [finding._asdict() for finding in section.findings],
        "budget_ms": ms(section.budget),
        "timeline": [
            {"name": name, "start_ms": ms(start), "end_ms": ms(end)}
            for name, start, end in section.timeline
        ],
    }


def for_terminal(sections: Sequence[Section]) -> Iterator[RenderableType]:
    for section in sections:
        rows = [(Text(level, _STYLES[level]), message) for level, _, message in section.findings]
        yield Group(Text(section.place, "bold"), *_timeline(section), table(["", ""], rows))
    if len(sections) == 1:
        yield Text("The file names no dependency, so there are no calls to check.", "yellow")
    levels: list[str] = [finding.level for section in sections for finding in section.findings]
    counts = [
        f"{count} {noun}{'s' * (count > 1)}"
        for level, noun in (("fail", "failure"), ("warning", "warning"))
        if (count := levels.count(level))
    ]
    verdict, style = ("do not add up", "red") if "fail" in levels else ("add up", "green")
    summary = f" ({', '.join(counts)})" if counts else ""
    yield Text(f"The budgets {verdict}{summary}.", f"bold {style}")


def _timeline(section: Section) -> Iterator[Text]:
    """Attempts are `#`, pauses `.`, the budget `=`, and time after the budget is `x`."""
    bounded = section.budget < math.inf
    bars = [("budget", 0.0, section.budget)] if bounded else []
    bars += section.timeline
    if not section.timeline or not (length := max(end for _, _, end in bars)):
        return
    budget_ends = round(section.budget / length * _WIDTH) if bounded else _WIDTH
    for name, start, end in bars:
        first = min(round(start / length * _WIDTH), _WIDTH - 1)
        cells = range(first, max(round(end / length * _WIDTH), first + 1))
        mark = {"budget": "=", "backoff": "."}.get(name, "#")
        over = sum(cell >= budget_ends for cell in cells) if end > section.budget else 0
        yield Text.assemble(
            f"  {name:<10}|{' ' * first}{mark * (len(cells) - over)}",
            ("x" * over, "red"),
            f"{' ' * (_WIDTH - cells.stop)}| {format_duration(end - start)}",
        )
