"""News of the state that workers share, and that lasts only while some process holds it."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple


class Shared(NamedTuple):
    kind: Literal["limits", "metrics"]
    path: Path


listeners: list[Callable[[Shared], None]] = []
"""Under `onbudget serve`, one passes the news to the supervisor."""


def announce(shared: Shared) -> None:
    """Call it while this process holds the state."""
    for listener in listeners:
        listener(shared)
