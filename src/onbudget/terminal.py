"""Print the parts of a report. Every cell is `Text`, so a name is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


def show(parts: Iterable[RenderableType]) -> None:
    """Print `parts`, with an empty line between them."""
    console = Console()
    for number, part in enumerate(parts):
        if number:
            console.print()
        # What is to be pasted keeps its lines whole, however narrow the terminal.
        console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))


def table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A title that begins with ">" has its column set to the right."""
    grid = Table(box=None, pad_edge=False, show_header=any(titles), header_style="bold")
    for title in titles:
        side = title.startswith(">")
        grid.add_column(
            Text(title.lstrip(">")), justify="right" if side else "left", overflow="fold"
        )
    for row in rows:
        grid.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid
