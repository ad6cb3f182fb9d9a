"""Run each scenario on real sockets with our plan, and with other libraries at their best.

    python -m benchmarks.scenarios [SCENARIO.toml ...] [--duration 10] [--rate 200]

The planner chooses each other library's settings. It takes those that meet the SLO with the fewest
attempts and with the same headroom as our plan. If none do, it takes those that come nearest.

    tenacity, stamina   one timeout, and up to five attempts
    nopanic             the same, or up to four hedges at one delay
    hedge-python        one hedge at a fixed delay, with its budget lifted; it retries no error

Other libraries may hedge, so they are compared with the cheaper of our plan and our hedged plan.
Every library gets the same faults, sends through httpx2, and is checked in the same way as a drill.
"""

import argparse
import asyncio
import logging
import random
import sys
from dataclasses import replace
from pathlib import Path

import httpx2
import nopanic
import stamina
import tenacity
from hedge import HedgeConfig
from hedge.transport import HedgedHttpxTransport

import onbudget
from onbudget import planner
from onbudget.http.semantics import retried_status
from onbudget.lab.drill import measure
from onbudget.lab.faultserver import stratify
from onbudget.planner.evaluation import evaluate, meets, policy_for
from onbudget.planner.model import HEADROOMS, model_of

EXAMPLES = Path(__file__).parent.parent / "examples" / "scenarios"
TIMES = sorted({round(0.01 * 1.03**step, 2) for step in range(235)})
"""10 ms to 10 s, in round numbers like those of our plans."""
NOISE = 0.01
"""Attempts per call that differ by less than this are a tie. One late timer can cause that."""
UNLIMITED = httpx2.Limits(max_connections=None, max_keepalive_connections=50)


class RetriedStatus(Exception):
    pass


RETRIED = (httpx2.TransportError, TimeoutError, RetriedStatus)


def uniform(most):
    return [([time] * attempts, False) for time in TIMES for attempts in range(1, most + 1)]


def hedged(most):
    return [
        ([time] * hedges + [last], True)
        for time in TIMES
        for hedges in range(1, most + 1)
        for last in (time, TIMES[-1])
    ]


def best(scenario, settings):
    model, slo = model_of(scenario), scenario.slo
    stressed, most_stressed = (model.under_stress(HEADROOMS[index]) for index in (0, -1))
    policies = [policy_for(model, rungs, slo, hedge) for rungs, hedge in settings]
    good = [policy for policy in policies if meets(model, policy, slo)]
    good = [policy for policy in good if meets(stressed, policy, slo)] or good

    def rank(evaluation):
        if not good:
            evaluation = evaluate(stressed, evaluation.policy, slo)
            missed = sum(not line.met for line in evaluation.lines)
            return missed, -round(evaluation.success, 3), evaluation.attempts_per_call
        # In a tie, prefer the settings that are least likely to cut an answer that is only late.
        spent = round(evaluate(most_stressed, evaluation.policy, slo).attempts_per_call, 3)
        return (
            round(evaluation.attempts_per_call, 3),
            not meets(most_stressed, evaluation.policy, slo),
            spent,
        )

    return min((evaluate(model, policy, slo) for policy in good or policies), key=rank)


def without_retries(scenario):
    """The scenario as it looks to a library that never retries a failure."""
    faults = [
        replace(fault, error=False, status=501) if fault.error or fault.status else fault
        for fault in scenario.faults
    ]
    return replace(scenario, faults=tuple(faults))


def attempt_with(client, timeout):
    async def attempt(url, headers):
        async with asyncio.timeout(timeout):
            status = (await client.get(url, headers=headers)).status_code
        if retried_status(status):
            raise RetriedStatus
        return status

    return attempt


def plain_client(**options):
    return httpx2.AsyncClient(timeout=None, limits=UNLIMITED, trust_env=False, **options)


def mean_pause(policy):
    return policy.pause_before(2, 0.5)


def with_tenacity(policy):
    client = plain_client()
    retry = tenacity.retry(
        retry=tenacity.retry_if_exception_type(RETRIED),
        stop=tenacity.stop_after_attempt(policy.max_attempts),
        wait=tenacity.wait_exponential(multiplier=mean_pause(policy)),
    )
    return client, retry(attempt_with(client, policy.timeouts[0]))


def with_stamina(policy):
    stamina.instrumentation.set_on_retry_hooks([])
    client = plain_client()
    retry = stamina.retry(
        on=RETRIED, attempts=policy.max_attempts, wait_initial=mean_pause(policy), wait_jitter=0
    )
    return client, retry(attempt_with(client, policy.timeouts[0]))


def with_nopanic(policy):
    client, first = plain_client(), policy.timeouts[0]
    attempt = attempt_with(client, None)
    if policy.hedge:
        hedge = nopanic.hedge(delay=first, max_hedges=policy.max_attempts - 1, on=RETRIED)
        return client, nopanic.timeout(sum(policy.timeouts))(hedge(attempt))
    backoff = nopanic.backoff.exponential(mean_pause(policy))
    retry = nopanic.retry(attempts=policy.max_attempts, on=RETRIED, backoff=backoff)
    return client, retry(nopanic.timeout(first)(attempt))


def with_hedge_python(policy):
    delay = policy.timeouts[0] if policy.hedge else 3600
    config = HedgeConfig(percentile=0, min_delay=delay, budget_percent=100, estimated_rps=1e6)
    inner = httpx2.AsyncHTTPTransport(limits=UNLIMITED)
    client = plain_client(transport=HedgedHttpxTransport(inner, config))
    return client, attempt_with(client, sum(policy.timeouts))


def with_onbudget(policy):
    client = onbudget.AsyncClient(policy=policy, trust_env=False)

    async def get(url, headers):
        return (await client.get(url, headers=headers)).status_code

    return client, get


async def run(make, evaluation, attempts, rate):
    client, get = make(evaluation.policy)
    budget = None if make is with_onbudget else evaluation.policy.total

    async def within_budget(url, headers):
        async with asyncio.timeout(budget):
            return await get(url, headers)

    async with client:
        return await measure(within_budget, evaluation, attempts, rate, on_end=None)


def compare(path, rate, duration):
    scenario = planner.load_scenario(path)
    single = best(scenario, uniform(5))
    libraries = {
        "onbudget": (with_onbudget, planner.plan(scenario)),
        "onbudget --hedge": (with_onbudget, planner.plan(scenario, hedge=True)),
        "tenacity": (with_tenacity, single),
        "stamina": (with_stamina, single),
        "nopanic": (with_nopanic, best(scenario, uniform(5) + hedged(4))),
        "hedge-python": (
            with_hedge_python,
            best(without_retries(scenario), uniform(1) + hedged(1)),
        ),
    }
    attempts = stratify(scenario, round(rate * duration), 5, random.Random(1))
    print(f"\n{Path(path).name}: {scenario.slo}")
    print(f"{'':17}{'timeouts, ms':31}{'success':>8}{'attempts':>9}{'p99, ms':>8}  SLO")
    spent = {}
    for name, (make, evaluation) in libraries.items():
        drill = asyncio.run(run(make, evaluation, attempts, rate))
        rungs = ",".join(f"{rung * 1000:g}" for rung in evaluation.timeouts)
        figures = drill.measured
        print(
            f"{name:17}{rungs + ' hedged' * evaluation.policy.hedge:31}{figures.success:8.2%}"
            f"{figures.attempts_per_call:9.3f}{figures.percentiles[99] * 1000:8.0f}  "
            + ("met" if drill.passed else f"misses {', '.join(drill.missed)}"),
            flush=True,
        )
        if drill.passed:
            spent[name] = figures.attempts_per_call
    ours = [spent.pop(name) for name in list(spent) if name.startswith("onbudget")]
    holds = bool(ours) and all(min(ours) <= theirs + NOISE for theirs in spent.values())
    print(
        "Holds: no other library meets the SLO with fewer attempts." if holds else "DOES NOT HOLD."
    )
    return holds


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("scenarios", nargs="*", default=sorted(EXAMPLES.glob("*.toml")))
    parser.add_argument("--rate", type=float, default=200)
    parser.add_argument("--duration", type=float, default=10, help="seconds for each library")
    options = parser.parse_args(argv)
    # hedge-python leaves an attempt running when its call times out, and asyncio reports each.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    holds = [compare(path, options.rate, options.duration) for path in options.scenarios]
    return 0 if all(holds) else 1


if __name__ == "__main__":
    sys.exit(main())
