"""The attempt that is being sent, for the pools and sockets below an HTTP library."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from math import inf
from typing import Literal, TypeVar

from onbudget.retries.attempt import AttemptState, Phase
from onbudget.retries.call import Call

T = TypeVar("T")

current_attempt: ContextVar[tuple[Call, AttemptState] | None] = ContextVar(
    "onbudget.current_attempt", default=None
)
"""The attempt being sent, for the pools and sockets that an HTTP library puts below us."""


def enter(phase: Phase) -> None:
    """Say how far the attempt in flight has got."""
    if current := current_attempt.get():
        current[1].enter(phase)


def note_address(address: str | None) -> None:
    """Say which IP address the attempt in flight is talking to."""
    if current := current_attempt.get():
        current[1].address = address


def reusable_since() -> float:
    """The attempt in flight takes only a connection that has answered since this instant."""
    current = current_attempt.get()
    return -inf if current is None else current[0].reusable_since(current[1])


def try_set_aside(status: int) -> bool:
    """Whether to stop using the connection on which the attempt in flight has just got `status`."""
    if status < 500 or (current := current_attempt.get()) is None:
        return False
    return current[0].dependency.replicas.try_set_aside(current[0].clock())


def opening_timeout(step: Literal["connect", "tls"]) -> float | None:
    """The policy's limit on a step of opening a connection, for the attempt in flight."""
    if (current := current_attempt.get()) is None:
        return None
    call, attempt = current
    configured = call.policy.connect_timeout if step == "connect" else call.policy.tls_timeout
    return call.opening_timeout(attempt, configured)


def best_first(found: Iterable[T], address: Callable[[T], str] = str) -> list[T]:
    """A name's addresses, in the order in which the attempt in flight should dial them."""
    if (current := current_attempt.get()) is None:
        return list(found)
    return current[0].dependency.replicas.best_first(found, current[0].clock(), address)


def unreachable(address: str) -> None:
    if current := current_attempt.get():
        current[0].dependency.replicas.unreachable(address, current[0].clock())
