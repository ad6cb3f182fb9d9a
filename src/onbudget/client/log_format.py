"""One line of the attempt log, as the client writes it and the planner reads it."""

from typing import Literal, TypeAlias, TypedDict

MARKER = "onbudget_attempts"
VERSION = 1

Ending: TypeAlias = Literal["answered", "failed", "cut", "left", "unsent"]
"""An attempt that was cut, or left running, gives only a lower bound on its duration. An unsent one
never got a connection from our own pool, and says nothing about the dependency."""


class AttemptRecord(TypedDict):
    start_ms: float
    """Milliseconds since the call began."""
    duration_ms: float
    ending: Ending
    status: int | None


class CallRecord(TypedDict):
    onbudget_attempts: int
    """The version of the format."""
    time: float
    """When the call began, in seconds since 1970."""
    method: str
    host: str
    route: str
    attempts: list[AttemptRecord]
