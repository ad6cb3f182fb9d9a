"""The planner agrees with the client: every way that a call can go is run through the engine."""

import asyncio
import itertools
import math
import random
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest

import onbudget
from onbudget.http.semantics import retried_status
from onbudget.planner import Slo, evaluation, plan
from onbudget.planner.outcome_table import FINE
from onbudget.planner.scenario import Fault, LogNormal, Request, Scenario
from tests.planner.scenarios import random_scenario

RANKS = (10, 30, 50, 70, 80, 90, 95, 98, 99, 99.5, 99.9, 100)
PAUSE_BEFORE = onbudget.Policy.pause_before


def possible_attempts(scenario, request):
    """Every attempt that the fault injector can draw, with its chance."""
    chances = defaultdict(float)
    for hits in itertools.product([True, False], repeat=len(scenario.faults)):
        rng = SimpleNamespace(random=iter([0.0 if hit else 1.0 for hit in hits]).__next__)
        rates = [
            f.rate if hit else 1 - f.rate for f, hit in zip(scenario.faults, hits, strict=True)
        ]
        chances[scenario.draw_attempt(request, rng)] += math.prod(rates)
    return list(chances.items())


async def call(policy, next_attempt):
    """Whether one call through the real engine succeeds, its attempts and its time."""
    made = 0

    @onbudget.retry(replace(policy, retry_quota=math.inf, breaker=False))
    async def send():
        nonlocal made
        made += 1
        attempt = next_attempt()
        await asyncio.sleep(attempt.seconds)
        if attempt.error or retried_status(attempt.status):
            raise ConnectionError
        return attempt.status

    clock = asyncio.get_running_loop().time
    started = clock()
    try:
        good = await send() == 200
    except (ConnectionError, TimeoutError):
        good = False
    return good, made, clock() - started


@pytest.mark.looptime
@pytest.mark.parametrize("hedge", [False, True])
@pytest.mark.parametrize("seed", range(40))
async def test_the_calculation_is_what_the_engine_does(seed, hedge, monkeypatch):
    rng = random.Random(seed)
    scenario = random_scenario(rng, backoff=rng.choice([0, 0.0403]))
    most = 3 if scenario.backoff else 4
    rungs = [rng.randrange(10, 250) / 1000 for _ in range(rng.randint(1 + hedge, most))]
    budget = rng.choice([None, round(sum(rungs) * rng.uniform(0.4, 1.1), 3) + 0.0005])
    # Two values of jitter, on both sides, so that the engine's cases can all be run.
    monkeypatch.setattr(evaluation, "FINE", FINE._replace(pauses=2))
    slo = Slo(percentiles=dict.fromkeys(RANKS, 1), budget=budget)
    predicted = plan(scenario, slo=slo, timeouts=rungs, hedge=hedge)

    jitters = list(itertools.product([0, 0.5] if scenario.backoff else [0], repeat=len(rungs) - 1))
    runs = []
    for draws, request in itertools.product(jitters, scenario.requests):
        monkeypatch.setattr(
            onbudget.Policy,
            "pause_before",
            lambda p, n, _, d=(*draws, 0): PAUSE_BEFORE(p, n, d[n - 2]),
        )
        choices, seen = possible_attempts(scenario, request), set()
        for sequence in itertools.product(choices, repeat=len(rungs)):
            if any(sequence[:length] in seen for length in range(len(sequence))):
                continue
            good, made, took = await call(
                predicted.policy, (attempt for attempt, _ in sequence).__next__
            )
            seen.add(sequence[:made])
            chance = request.share * math.prod(chance for _, chance in sequence[:made])
            runs.append((took, chance / len(jitters), good, made))

    assert predicted.success == pytest.approx(sum(p * good for _, p, good, _ in runs), abs=1e-9)
    assert predicted.attempts_per_call == pytest.approx(sum(p * n for _, p, _, n in runs), abs=1e-9)
    runs.sort()
    ended = list(itertools.accumulate(chance for _, chance, _, _ in runs))
    for rank in RANKS:
        took = next(run[0] for run, by in zip(runs, ended, strict=True) if by >= rank / 100 - 1e-11)
        assert predicted.percentiles[rank] == pytest.approx(took, abs=1e-5), rank
    assert runs[-1][0] <= predicted.worst_case + 1e-5


@pytest.mark.looptime
@pytest.mark.parametrize("hedge", [False, True])
async def test_a_log_normal_with_real_jitter_agrees_with_a_sample(hedge, monkeypatch):
    rng = random.Random(1)
    monkeypatch.setattr("onbudget.retries.call.draw", rng.random)
    request = Request("query", 1, LogNormal(0.05, 0.6))
    scenario = Scenario((request,), (Fault(0.2, error=True), Fault(0.1, 0.3)), backoff=0.05)
    predicted = plan(
        scenario, slo="p50=1s,p80=1s,budget=400ms", timeouts=[0.07, 0.1, 0.2], hedge=hedge
    )
    count = 2500
    runs = [
        await call(predicted.policy, lambda: scenario.draw_attempt(request, rng))
        for _ in range(count)
    ]
    assert sum(good for good, _, _ in runs) / count == pytest.approx(predicted.success, abs=0.02)
    assert sum(n for _, n, _ in runs) / count == pytest.approx(
        predicted.attempts_per_call, abs=0.05
    )
    for rank in (50, 80):
        share = sum(took <= predicted.percentiles[rank] for _, _, took in runs) / count
        assert share == pytest.approx(rank / 100, abs=0.03)
