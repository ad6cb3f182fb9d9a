"""Deal a scenario's faults to a run of calls, as from a shuffled deck.

Rolled like dice, a fault of 10% strikes 84 of 1,000 calls in one run and 117 in the next. Dealt,
it strikes 100 of them, and 10 of those again on their second attempt. Each call still has the
scenario's chances, but the run as a whole has next to no luck in it.
"""

import math
import random
from dataclasses import replace
from typing import TypeAlias

from onbudget.planner.scenario import Fault, Request, Scenario, SimulatedAttempt

AttemptOutcomes: TypeAlias = list[SimulatedAttempt]
"""What each attempt of one call meets."""


def stratify(
    scenario: Scenario, calls: int, attempts: int, rng: random.Random
) -> list[AttemptOutcomes]:
    hands: list[AttemptOutcomes] = [[] for _ in range(calls)]
    # The calls in a group have met the same so far, and each fault takes its share of each group.
    groups: list[tuple[Request, tuple[Fault, ...], list[AttemptOutcomes]]] = []
    rest = hands
    for number, request in enumerate(scenario.requests):
        shares = sum(later.share for later in scenario.requests[number:])
        taken, rest = _cut(rest, request.share / shares if shares else 1, rng)
        groups.append((request, (), taken))
    for _ in range(attempts):
        for fault in scenario.faults:
            before, groups, certain = groups, [], replace(fault, rate=1)
            for request, struck, group in before:
                hit, spared = _cut(group, fault.rate, rng)
                groups += [(request, (*struck, certain), hit)] if hit else []
                groups += [(request, struck, spared)] if spared else []
        for request, struck, group in groups:
            settled = Scenario((request,), struck)
            for hand in group:
                hand.append(settled.draw_attempt(request, rng))
        groups = [(request, (), group) for request, _, group in groups]
    rng.shuffle(hands)
    return hands


def _cut(
    hands: list[AttemptOutcomes], share: float, rng: random.Random
) -> tuple[list[AttemptOutcomes], list[AttemptOutcomes]]:
    """Rounded at random, so that a share of less than one call is still right on average."""
    count = math.floor(len(hands) * share + rng.random())
    return hands[:count], hands[count:]
