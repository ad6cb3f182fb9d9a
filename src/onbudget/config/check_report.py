"""Lay an audit out for a terminal, with each dependency's call drawn against its budget."""

import math
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from onbudget.config.check import Section
from onbudget.durations import format_duration
from onbudget.terminal import table

_WIDTH = 48
_STYLES = {"ok": "green", "warning": "yellow", "fail": "bold red"}


def sections(audit: Sequence[Section]) -> Iterator[RenderableType]:
    for section in audit:
        rows = [(Text(level, _STYLES[level]), message) for level, _, message in section.findings]
        yield Group(Text(section.place, "bold"), *_timeline(section), table(["", ""], rows))
    if len(audit) == 1:
        yield Text("The file names no dependency, so there are no calls to check.", "yellow")
    levels: list[str] = [finding.level for section in audit for finding in section.findings]
    counts = [
        f"{count} {noun}{'s' * (count > 1)}"
        for level, noun in (("fail", "failure"), ("warning", "warning"))
        if (count := levels.count(level))
    ]
    verdict = "do not add up" if "fail" in levels else "add up"
    tally = f" ({', '.join(counts)})" if counts else ""
    yield Text(f"The budgets {verdict}{tally}.", "bold red" if "fail" in levels else "bold green")


def _timeline(section: Section) -> Iterator[Text]:
    """Attempts are `#`, pauses `.`, the budget `=`, and whatever falls after the budget `x`."""
    bounded = section.budget < math.inf
    bars = [("budget", 0.0, section.budget)] if bounded else []
    bars += section.timeline
    if not section.timeline or not (length := max(end for _, _, end in bars)):
        return
    cut = round(section.budget / length * _WIDTH) if bounded else _WIDTH
    for name, start, end in bars:
        first = min(round(start / length * _WIDTH), _WIDTH - 1)
        cells = range(first, max(round(end / length * _WIDTH), first + 1))
        mark = {"budget": "=", "backoff": "."}.get(name, "#")
        over = sum(cell >= cut for cell in cells) if end > section.budget else 0
        yield Text.assemble(
            f"  {name:<10}|{' ' * first}{mark * (len(cells) - over)}",
            ("x" * over, "red"),
            f"{' ' * (_WIDTH - cells.stop)}| {format_duration(end - start)}",
        )
