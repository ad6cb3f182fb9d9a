"""Print the parts of a report. Every cell is `Text`, so a name is never read as markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text


def show(parts: Iterable[RenderableType]) -> None:
    """Print `parts`, with an empty line between them."""
    console = Console()
    for number, part in enumerate(parts):
        if number:
            console.print()
        # Text that the user will paste is never wrapped, however narrow the terminal is.
        console.print(part, soft_wrap=isinstance(part, Text) and bool(part.no_wrap))


def table(titles: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A title that begins with ">" makes its column right-aligned."""
    grid = Table(box=None, pad_edge=False, show_header=any(titles), header_style="bold")
    for title in titles:
        side: JustifyMethod = "right" if title.startswith(">") else "left"
        grid.add_column(Text(title.lstrip(">")), justify=side, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    return grid
