"""Announce the files that workers share, which last only while some process has them open."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple


class Shared(NamedTuple):
    kind: Literal["limits", "metrics"]
    path: Path


listeners: list[Callable[[Shared], None]] = []
"""Under `onbudget serve`, a listener asks the supervisor to keep the file open."""


def announce(shared: Shared) -> None:
    """Call it while this process has the file open."""
    for listener in listeners:
        listener(shared)
