"""Run a ladder through the real client against a faulty server, and judge what was measured."""

import gc
import json
import math
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from onbudget.client.httpx import AsyncClient
from onbudget.durations import format_duration
from onbudget.errors import ConfigError
from onbudget.lab import faultserver
from onbudget.lab.load import CallResult, allow_many_sockets, open_loop, percentile, steady
from onbudget.lab.processes import Server
from onbudget.lab.raw_client import RawClient
from onbudget.lab.sampling import AttemptOutcomes, stratify
from onbudget.planner import confidence
from onbudget.planner.confidence import Interval
from onbudget.planner.evaluation import Evaluation, Figures, Objective, ms
from onbudget.planner.model import HEADROOMS, SLACK
from onbudget.planner.scenario import Scenario, SimulatedAttempt

MAX_RATE = 2000
MAX_CALLS = 200_000

Get: TypeAlias = Callable[[str, dict[str, str]], Awaitable[int]]
"""Makes one call to a URL, with the same headers on every attempt, and returns its status."""
OnEnd: TypeAlias = Callable[[CallResult[int]], object] | None


class Sample(NamedTuple):
    """For each call: how it ended, and how many of its attempts the server saw."""

    outcomes: Sequence[CallResult[int]]
    attempts: Sequence[int]


class Finding(NamedTuple):
    """One figure. `verdict` is "unproven" if the prediction meets the SLO's line and the sample
    can neither confirm nor refute that. A figure that the SLO does not name has none."""

    name: str
    wanted: float | None
    predicted: float
    measured: Interval
    verdict: Literal["met", "unproven", "missed"] | None


@dataclass(frozen=True)
class Drill:
    """`lateness` is how long after it was due the load generator started a call, at p99."""

    predicted: Evaluation
    measured: Figures
    findings: tuple[Finding, ...]
    calls: int
    lateness: float

    @property
    def missed(self) -> list[str]:
        return [finding.name for finding in self.findings if finding.verdict == "missed"]

    @property
    def passed(self) -> bool:
        return not self.missed

    def as_json(self) -> dict[str, Any]:
        intervals_of: dict[str, list[float | None]] = {}
        for name, _, _, (_, *bounds), _ in self.findings:
            if name in ("success", "attempts_per_call"):
                intervals_of[name] = [round(bound, 6) for bound in bounds]
            elif name != "budget":
                intervals_of[f"{name}_ms"] = [ms(b) if b < math.inf else None for b in bounds]
        return {
            "passed": self.passed,
            "predicted": self.predicted.as_json(),
            "measured": self.measured.as_json(),
            "confidence": confidence.CONFIDENCE,
            "intervals": intervals_of,
            "verdicts": {each.name: each.verdict for each in self.findings if each.verdict},
            "calls": self.calls,
            "lateness_ms": ms(self.lateness),
        }


def count_calls(rate: float, duration: float) -> int:
    if not 0 < rate <= MAX_RATE:
        raise ConfigError(f"rate = {rate:g} must be above 0, and at most {MAX_RATE} a second.")
    if not 1 <= rate * duration <= MAX_CALLS:
        raise ConfigError(
            f"{rate:g} calls a second for {format_duration(duration)} is {rate * duration:,.0f} "
            f"calls. A drill makes from 1 to {MAX_CALLS:,}: change the rate or the duration."
        )
    return round(rate * duration)


async def run_drill(
    scenario: Scenario,
    predicted: Evaluation,
    rate: float,
    duration: float,
    seed: int | None = None,
    on_end: OnEnd = None,
) -> Drill:
    policy = predicted.policy
    hands = stratify(
        scenario, count_calls(rate, duration), policy.max_attempts, random.Random(seed)
    )
    async with AsyncClient(policy=policy, trust_env=False) as client:

        async def get(url: str, headers: dict[str, str]) -> int:
            return int((await client.get(url, headers=headers)).status_code)

        return compare_with_slo(predicted, await take_sample(get, hands, rate, on_end))


async def take_sample(
    get: Get, hands: Sequence[AttemptOutcomes], rate: float, on_end: OnEnd = None
) -> Sample:
    """Make one call for each hand, against a fault server in a process of its own."""
    allow_many_sockets()
    with Server(faultserver.__name__) as server:
        await server.ready()
        # The first call imports half of the HTTP library, which is no part of what is measured.
        await open_loop(
            lambda _: get(server.url, faultserver.announce("first", [SimulatedAttempt(0)])), [0]
        )
        gc.freeze()  # Nor is a collection that walks through all that this process has loaded.
        try:
            outcomes = await open_loop(
                lambda number: get(server.url, faultserver.announce(number, hands[number])),
                steady(rate, len(hands) / rate),
                on_end,
            )
        finally:
            gc.unfreeze()
        with RawClient(server.port, timeout=60) as caller:
            seen = json.loads((await caller.send("GET", "/")).body)
    return Sample(outcomes, [seen.get(str(number), 0) for number in range(len(hands))])


def compare_with_slo(predicted: Evaluation, sample: Sample) -> Drill:
    outcomes = sample.outcomes
    seconds = [outcome.seconds for outcome in outcomes]
    success = confidence.share_interval(sum(each.result == 200 for each in outcomes), len(outcomes))
    times = {rank: confidence.percentile_interval(seconds, rank) for rank in predicted.percentiles}
    attempts = confidence.mean_interval(sample.attempts)
    lines = {line.name: line for line in predicted.lines}

    figures = [("success", predicted.success, success)]
    figures += [(f"p{rank:g}", predicted.percentiles[rank], times[rank]) for rank in times]
    if "budget" in lines:
        # A call that is cut at its budget ends just after it, by as much as any timer is late.
        longest, late = max(seconds), max(outcome.late for outcome in outcomes)
        own = (longest - SLACK - late) / (1 + HEADROOMS[0])
        figures.append(("budget", predicted.worst_case, Interval(longest, own, own)))
    figures.append(("attempts_per_call", predicted.attempts_per_call, attempts))
    return Drill(
        predicted,
        Figures(success.value, attempts.value, {rank: times[rank].value for rank in times}),
        tuple(_finding(*figure, lines.get(figure[0])) for figure in figures),
        len(outcomes),
        percentile([outcome.late for outcome in outcomes], 99),
    )


def _finding(name: str, predicted: float, measured: Interval, line: Objective | None) -> Finding:
    """Where the interval lies on one side of the line, it decides. Otherwise the prediction does,
    so that chance does not fail a good ladder, nor a short drill pass a bad one. But a prediction
    that the sample refutes cannot excuse a figure that misses."""
    if line is None:
        return Finding(name, None, predicted, measured, None)
    if name == "success":
        value, low, high = (figure >= line.wanted for figure in measured)
        refuted = measured.high < predicted
    else:
        value, low, high = (figure <= line.wanted for figure in measured)
        refuted = measured.low > predicted * (1 + HEADROOMS[0]) + SLACK
    if low and high:
        return Finding(name, line.wanted, predicted, measured, "met")
    excused = (low or high) and line.met and (value or not refuted)
    return Finding(name, line.wanted, predicted, measured, "unproven" if excused else "missed")
