"""Lay advice out for a terminal, and show how far the reading has got."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import DownloadColumn, Progress
from rich.text import Text

from onbudget.planner.logs.planning import Advice
from onbudget.planner.report import wording
from onbudget.planner.report.plan import remarks, to_paste
from onbudget.terminal import table

_STYLES = {"met": "green", "unproven": "yellow", "missed": "bold red"}


def sections(advice: Advice) -> Iterator[RenderableType]:
    plan, hopeful = advice.plan, advice.hopeful
    colour = "green" if advice.holds else "yellow" if hopeful and hopeful.feasible else "red"
    yield Text(wording.headline(advice), f"bold {colour}")
    yield table(*wording.routes(advice))
    if plan and hopeful:
        titles, rows = wording.readings(advice, plan, hopeful)
        marked: list[list[str | Text]] = [
            [*row[:-1], Text(row[-1], _STYLES.get(row[-1], ""))] for row in rows
        ]
        yield table(titles, marked)
        yield table(*wording.rungs(plan))
    if not (hopeful and hopeful.feasible):
        yield Text("What more load would buy, between the cautious and the hopeful reading:")
        yield table(*wording.trade_off(advice))
    yield remarks(wording.remarks(advice))
    if plan:
        yield from to_paste(plan.policy)


@contextmanager
def progress_bar(paths: Sequence[str]) -> Iterator[Callable[[int], object]]:
    """On standard error, if that is a terminal. Call what it gives with each count of bytes."""
    console = Console(stderr=True)
    total = sum(map(os.path.getsize, paths)) if all(map(os.path.isfile, paths)) else None
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Reading", total=total)
        yield lambda size: bar.advance(task, size)
