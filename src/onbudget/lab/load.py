"""Open-loop load: calls start when they are due, even if earlier calls have not ended.

A generator that waits for answers slows down with the system that it measures, and so never sees
the queue that real callers would.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from onbudget.deadlines.timers import clock

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class CallResult(Generic[T]):
    due: float  # Seconds from the start of the load.
    late: float  # How long after that it started. It is large if the generator is short of CPU.
    seconds: float  # From when it was due until it ended.
    result: T | Exception


def steady(rate: float, duration: float) -> Iterator[float]:
    """Evenly spaced arrivals."""
    return (number / rate for number in range(round(rate * duration)))


def poisson(rate: float, duration: float, rng: random.Random) -> Iterator[float]:
    """Arrivals of independent callers."""
    due = 0.0
    while (due := due + rng.expovariate(rate)) < duration:
        yield due


async def open_loop(
    call: Callable[[int], Awaitable[T]],
    arrivals: Iterable[float],
    on_end: Callable[[CallResult[T]], object] | None = None,
) -> list[CallResult[T]]:
    """Start `call(0)`, `call(1)` and so on at `arrivals`. The results come in that order."""
    now = clock()
    start = now()
    results: dict[int, CallResult[T]] = {}

    async def timed(number: int, due: float) -> None:
        late = now() - start - due
        try:
            result: T | Exception = await call(number)
        except Exception as error:
            # Its traceback would keep a whole request alive for the rest of the run.
            error.__cause__ = error.__context__ = None
            result = error.with_traceback(None)
        results[number] = CallResult(due, late, now() - start - due, result)
        if on_end is not None:
            on_end(results[number])

    async with asyncio.TaskGroup() as calls:
        for number, due in enumerate(arrivals):
            if (wait := start + due - now()) > 0:
                await asyncio.sleep(wait)
            calls.create_task(timed(number, due))
    return [results[number] for number in range(len(results))]


def percentile(values: Iterable[float], rank: float) -> float:
    """The nearest-rank percentile, as in the planner."""
    ordered = sorted(values)
    return ordered[max(math.ceil(len(ordered) * rank / 100 - 1e-9), 1) - 1]


def allow_many_sockets() -> None:
    """Raise the limit on open files, for this process and its children. macOS starts at 256."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 10240 if hard == resource.RLIM_INFINITY else min(hard, 65536)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
