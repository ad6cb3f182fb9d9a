"""Give a scenario's faults to a run of calls by stratified sampling.

With independent draws, a fault of 10% hits 84 of 1,000 calls in one run and 117 in the next. Here
it hits 100 of them, and 10 of those again on their second attempt. Each call still has the
scenario's probabilities, but the totals of the run hardly depend on chance.
"""

import math
import random
from dataclasses import replace
from typing import TypeAlias

from onbudget.planner.scenario import Fault, Scenario, SimulatedAttempt

AttemptOutcomes: TypeAlias = list[SimulatedAttempt]
"""What happens to each attempt of one call."""
Calls: TypeAlias = list[AttemptOutcomes]


def stratify(scenario: Scenario, count: int, attempts: int, rng: random.Random) -> Calls:
    calls: Calls = [[] for _ in range(count)]
    rest = calls
    for number, request in enumerate(scenario.requests):
        shares = sum(later.share for later in scenario.requests[number:])
        taken, rest = _split(rest, request.share / shares if shares else 1, rng)
        # The calls in a stratum have had the same faults. Each fault hits its share of each one.
        strata: list[tuple[tuple[Fault, ...], Calls]] = [((), taken)]
        for _ in range(attempts):
            for fault in scenario.faults:
                before, strata, certain = strata, [], replace(fault, rate=1)
                for faults, stratum in before:
                    hit, spared = _split(stratum, fault.rate, rng)
                    strata += [((*faults, certain), hit)] if hit else []
                    strata += [(faults, spared)] if spared else []
            for faults, stratum in strata:
                for outcomes in stratum:
                    outcomes.append(Scenario((request,), faults).draw_attempt(request, rng))
            strata = [((), stratum) for _, stratum in strata]
    rng.shuffle(calls)
    return calls


def _split(calls: Calls, share: float, rng: random.Random) -> tuple[Calls, Calls]:
    """Round at random, so that a share of less than one call is still right on average."""
    count = math.floor(len(calls) * share + rng.random())
    return calls[:count], calls[count:]
