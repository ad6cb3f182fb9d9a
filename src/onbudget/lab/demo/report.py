"""Show the demo in a terminal of 80 columns."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from onbudget.durations import format_duration
from onbudget.lab.demo.acts import ActResult

OPENING = Text.assemble(
    ("An order service calls inventory, over real sockets. ", "bold"),
    "It runs twice: plain, on\n"
    "uvicorn and httpx2, and on onbudget. Both give a call 300 ms and one retry, and\n"
    "both get the same load and faults. Every figure is measured as you watch.\n\n",
    (
        "refused   told at once to come back later: 429 or 503, and not in p50 or p99\n"
        "lost      no answer: the connection failed, or the customer gave up waiting\n"
        "twice     orders whose stock was reserved twice\n"
        "attempts  calls that reached inventory, for each order",
        "dim",
    ),
)


def _time(milliseconds: float) -> str:
    return format_duration(round(milliseconds / 1000, 2 if milliseconds >= 1000 else 3))


_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "success": ("success", lambda share: "100%" if share == 1 else f"{min(share, 0.999):.1%}"),
    **{f"p{rank}_ms": (f"p{rank}", _time) for rank in (50, 70, 95, 99)},
    "refused": ("refused", str),
    "lost": ("lost", str),
    "reserved_twice": ("twice", str),
    "attempts": ("attempts", "{:.2f}".format),
    "of_capacity": ("of capacity", "{:.0%}".format),
    "recovery_ms": ("back in", lambda time: "never" if time is None else _time(time)),
    "timeouts_ms": ("timeouts, ms", lambda rungs: ", ".join(map(str, rungs))),
    "missed": ("SLO", lambda lines: f"misses {', '.join(lines)}" if lines else "met"),
}
_BAD_UNLESS_ZERO = ("lost", "reserved_twice", "missed")


def act(result: ActResult) -> RenderableType:
    keys = [key for key in _COLUMNS if all(key in row for row in result.figures.values())]
    figures = Table(box=None, pad_edge=False, header_style="dim")
    figures.add_column(min_width=8)
    for key in keys:
        figures.add_column(_COLUMNS[key][0], justify="right", min_width=6)
    for (side, row), style in zip(result.figures.items(), ("", "bold"), strict=True):
        cells = [
            Text(_COLUMNS[key][1](row[key]), "red" if key in _BAD_UNLESS_ZERO and row[key] else "")
            for key in keys
        ]
        figures.add_row(side, *cells, style=style)
    promises = [
        Text(f"kept: {promise}", "green") if kept else Text(f"BROKEN: {promise}", "bold red")
        for promise, kept in result.promises.items()
    ]
    heading = Table.grid()
    heading.add_column(width=10, style="bold cyan")
    heading.add_row(result.name.capitalize(), Text(result.setting))
    return Group("", heading, Padding(Group(figures, *promises), (0, 0, 0, 2), expand=False))


def closing(results: Sequence[ActResult], seconds: float) -> Text:
    kept = [kept for each in results for kept in each.promises.values()]
    verdict = f"All {len(kept)} promises kept, in {seconds:.0f} s.", "bold green"
    if broken := ", ".join(each.name for each in results if not all(each.promises.values())):
        verdict = f"{kept.count(False)} of {len(kept)} promises broken: {broken}.", "bold red"
    advice = f"The services to copy are orders.py and inventory.py, in\n{Path(__file__).parent}"
    return Text.assemble("\n", verdict, "\n", advice)
