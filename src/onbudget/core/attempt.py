"""One attempt: its limits, how far it has got and what it met."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

from onbudget.core.deadline import Scope
from onbudget.core.durations import format_duration

if TYPE_CHECKING:
    from onbudget.core.alarms import Clock

Phase: TypeAlias = Literal["pool", "connect", "send", "headers", "body"]


class Failure(NamedTuple):
    """What went wrong with an attempt, in the terms that the rules need."""

    reason: str
    sent: bool = True
    """The dependency may have received the request."""
    timed_out: bool = False
    retry_after: float = 0.0
    final: bool = False
    """The dependency said not to try again."""
    counts: bool = True
    """It says something about the dependency's health. A 429 does not, nor a full pool."""
    invited: bool = False
    """The dependency asked for the request again, so even a write with no key may be repeated."""
    key_in_use: bool = False
    """Another attempt of this call holds the idempotency key, and is probably still running."""


class Attempt(Scope):
    """While it runs it is the current scope, so `remaining()` gives its limit.

    `at` is its rung as long as another attempt may follow, and `latest` otherwise.
    """

    __slots__ = (
        "address",
        "cut",
        "ended",
        "failure",
        "followed",
        "header_limit",
        "latest",
        "number",
        "pause",
        "phase",
        "phase_began",
        "started",
        "status",
        "writes",
    )

    def __init__(
        self, clock: Clock, now: float, number: int, latest: float, parent: Scope | None
    ) -> None:
        # Not by way of `Scope.__init__`: this is the hot path.
        self.clock = clock
        self.at = self.latest = latest
        self.budget = latest - now
        self.parent = parent
        self.troubled = set()
        self.number = number
        self.started = self.phase_began = now
        self.ended = math.inf
        # An adapter that cannot see its library's phases leaves this as it is.
        self.phase: Phase = "headers"
        self.header_limit = math.inf
        self.pause: float | None = None
        self.followed = self.cut = False
        self.failure: Failure | None = None
        self.status: int | None = None
        self.address: str | None = None
        """The IP address of its connection, if the adapter can see it."""
        self.writes = 0
        """Calls inside it that may have written, and would write again were it repeated."""

    def enter(self, phase: Phase) -> None:
        self.phase = phase
        self.phase_began = self.clock()

    def next_check(self, now: float) -> float:
        """The earliest instant at which a limit can strike."""
        if self.header_limit == math.inf or self.phase == "body":
            return self.at
        since = self.phase_began if self.phase == "headers" else now
        return min(self.at, since + self.header_limit)

    def timeout(self, now: float) -> Failure:
        """What it met, if it is cut now."""
        missing = {
            "pool": "no free connection",
            "connect": "no connection",
            "body": "only part of an answer",
        }.get(self.phase, "no answer")
        return Failure(
            f"{missing} in {format_duration(now - self.started)}",
            sent=self.phase not in ("pool", "connect"),
            timed_out=True,
            counts=self.phase != "pool",
        )

    def __repr__(self) -> str:
        return f"attempt {self.number}: {self.failure.reason if self.failure else 'no failure'}"
