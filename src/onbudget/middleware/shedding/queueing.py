"""The signs that distinguish a queue from a partition that is only slow."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

HISTORY = 16
GROWTH = 0.25
"""Seconds of delay gained each second, as at 1.3 times capacity. A dependency that gets slower
does so all at once, or more gradually."""
STEADY = 1.3
# Steps, windows in a step, and arrivals as a multiple of the answers before and of those now.
_GROWTH_TESTS = (
    (2, 1, 2.5, 2.5),
    (3, 1, 1.6, 1.3),
    (3, 2, 1.6, 1.3),
    (3, 3, 0, 1.3),
    (3, 5, 0, 1.2),
)


class Window(NamedTuple):
    """A short period of a partition's answers."""

    end: float
    quickest: float
    """The tenth percentile of their latencies."""
    spread: float
    """How much longer than that they took on average."""
    answered: int
    in_flight: int
    abandoned: bool


def growing(recent: Sequence[Window], normal_throughput: float) -> bool:
    """The delay and the number in flight have both grown, step after step.

    A dependency that suddenly gets slower looks the same for a moment. So in a shorter period,
    arrivals must be further above the partition's throughput, both earlier and now.
    """
    if not _steady(recent):
        return False
    for count, stride, surge, excess in _GROWTH_TESTS:
        span = recent[-count * stride - 1 :]
        if len(span) <= count * stride:
            break
        first, last, steps = span[0], span[-1], list(pairwise(span[::stride]))
        answered, piled = sum(w.answered for w in span[1:]), last.in_flight - first.in_flight
        if (
            answered + piled >= surge * normal_throughput * (last.end - first.end)
            and answered + piled >= excess * answered
            and _delay_grows(span[::stride])
            # By more than chance explains, and not by one burst, which will clear by itself.
            and last.quickest - first.quickest > 3 * fmean(w.spread for w in span)
            and piled > 3 * (chance := math.sqrt(2 * answered + piled))
            and piled - max(b.in_flight - a.in_flight for a, b in steps) > 1.5 * chance
        ):
            return True
    return False


def arrival_spike(recent: Sequence[Window], normal_throughput: float) -> bool:
    """Arrivals at a stable partition have doubled, its answers have not, and a delay has begun.

    With slow handlers, `growing` would see that only after hundreds more had joined the queue.
    """
    if len(recent) < HISTORY:
        return False
    before, span = recent[:-7], recent[-7:]
    answered = sum(w.answered for w in span[1:])
    arrived = answered + span[-1].in_flight - span[0].in_flight
    usual = fmean(w.quickest + 3 * w.spread for w in before)
    return (
        arrived >= 2 * max(answered, normal_throughput * (span[-1].end - span[0].end))
        and span[-1].quickest > usual
        and _delay_grows(span[-3:])
        and span[-1].in_flight > span[-3].in_flight  # Not one burst, which has ended.
    )


def _delay_grows(marks: Sequence[Window]) -> bool:
    return all(b.quickest - a.quickest >= GROWTH * (b.end - a.end) for a, b in pairwise(marks))


def _steady(recent: Sequence[Window]) -> bool:
    """A full pool has answered at one rate since the delay began. The rate of a partition that has
    just started, or has suddenly become slower, is still rising."""
    floor = min(w.quickest for w in recent)
    began = max(n for n, w in enumerate(recent) if w.quickest <= floor * 1.05 + 0.01)
    delayed = recent[began:]
    half = len(delayed) // 2
    return len(delayed) > 2 and _rate(delayed[half:]) <= STEADY * _rate(delayed[: half + 1])


def _rate(span: Sequence[Window]) -> float:
    return sum(w.answered for w in span[1:]) / (span[-1].end - span[0].end)


def giving_up(recent: Sequence[Window]) -> bool:
    """Callers are giving up, and the queue is not simply draining after the load has stopped."""
    last = recent[-4:]
    return sum(w.abandoned for w in last) >= 3 and last[-1].in_flight >= 0.9 * last[0].in_flight


def piling_up(recent: Sequence[Window], busy_for: float) -> bool:
    """Handlers that await often share the CPU in short slices, so the loop's lag stays low while
    more and more are in flight. Callers that wait for each answer keep that number flat."""
    last = recent[-1]
    earlier = [w.in_flight for w in recent if 0.5 <= last.end - w.end <= busy_for]
    return len(earlier) >= 3 and (last.abandoned or last.in_flight > 1.2 * max(earlier) + 10)


def abandoned(abandoned_after: Sequence[float], quickest: float, answered: int) -> bool:
    """Whether many of the callers who left had waited about as long as the quickest answers took.

    One that leaves sooner is following a ladder of timeouts. One that waited far longer met a
    slow request, and not a queue.
    """
    return (
        sum(0.9 * quickest <= after <= 1.5 * quickest for after in abandoned_after) >= answered / 4
    )
