"""Compare what `onbudget check` and `load` say about random policies with what real calls do."""

import asyncio
import math
import random
from contextlib import suppress

import httpx2
import pytest

import onbudget
from onbudget import ConfigError, Policy
from onbudget.config import timing
from onbudget.config.check import check_config
from onbudget.config.loading import Config, DependencySettings, check_consistency
from onbudget.config.settings import ServerSettings
from onbudget.retries import call

pytestmark = pytest.mark.looptime


def random_cases(count=150):
    """Pairs of a policy and a budget. No sum of these times is likely to equal another."""
    rng, streams = random.Random(1), random.Random(2)

    def seconds():
        return round(10 ** rng.uniform(-1.5, 0.6), 4)

    def sometimes(value):
        return value if rng.random() < 0.4 else None

    for _ in range(count):
        ladder = [seconds() for _ in range(rng.randint(1, 4))] if rng.random() < 0.7 else None
        policy = Policy(
            timeouts=ladder,
            attempts=None if ladder else sometimes(rng.randint(1, 5)),
            hedge=len(ladder or ()) > 1 and rng.random() < 0.4,
            total=sometimes(2 * seconds()),
            header_timeout=sometimes(seconds()),
            backoff=rng.choice([0, 0.1, seconds()]),
            first_chunk_timeout=streams.choice([None, None, round(streams.uniform(0.05, 4), 4)]),
        )
        yield policy, 2 * seconds()


@pytest.fixture
def run(monkeypatch):
    """Make a real call whose attempts all hang, or all fail at once."""

    async def run(policy, jitter, budget=math.inf, hangs=True):
        monkeypatch.setattr(call, "draw", lambda: jitter)
        attempts = []

        async def dependency(request):
            await asyncio.sleep(1000 if hangs else 0)
            raise httpx2.ReadError("reset")

        client = onbudget.AsyncClient(
            policy=policy,
            transport=httpx2.MockTransport(dependency),
            on_attempt=attempts.append,
            trust_env=False,
        )
        with suppress(onbudget.DeadlineExceeded, httpx2.ReadError):
            async with onbudget.deadline(budget):
                await client.send(client.build_request("GET", "http://stock/"), stream=True)
        return sorted((each.start, each.start + each.duration) for each in attempts)

    return run


def config_of(policy, budget):
    dependency = DependencySettings("http://stock", policy, onbudget.Pool(), None)
    return Config("test", ServerSettings(budget=budget), {}, {"stock": dependency})


async def test_the_timeline_and_the_longest_call_are_those_of_a_real_call(run):
    exact = 0
    for policy, budget in random_cases():
        _, section = check_config(config_of(policy, budget))
        drawn = [time for name, *times in section.timeline if name != "backoff" for time in times]
        runs = [await run(policy, jitter) for jitter in (0, 0.5, 1)]
        assert drawn == pytest.approx([t for times in runs[0] for t in times], abs=1e-4), policy
        longest = max(end for attempts in runs for _, end in attempts)
        assert longest <= timing.longest_call(policy) + 1e-4, policy
        exact += longest == pytest.approx(timing.longest_call(policy), abs=1e-4)
        if section.findings[0].level == "ok":
            assert longest <= budget + 1e-4, policy
    assert exact > 110  # The limit is not only safe: most calls reach it.


async def test_an_attempt_is_reported_exactly_when_it_cannot_run(run):
    reported = 0
    for policy, budget in random_cases():
        _, section = check_config(config_of(policy, budget))
        messages = [finding.message for finding in section.findings if finding.check == "rung"]
        slow, quick = [len(await run(policy, 1, budget, hangs)) for hangs in (True, False)]
        most = timing.most_attempts(policy, min(budget, policy.call_limit))
        # A hedged call can make even more attempts if some fail at once and others hang.
        assert most >= max(slow, quick) if policy.hedge else most == quick, policy
        if most < policy.max_attempts:
            expected = [f"Attempt {most + 1}"]
        else:
            expected = [f"Rung {slow + 1}"] if policy.timeouts and slow < most else []
        assert [message.partition(" can never")[0] for message in messages] == expected, policy
        reported += len(messages)
    assert reported > 30


async def test_load_refuses_a_ladder_only_if_a_slow_attempt_is_never_retried(run):
    refused = 0
    for policy, budget in random_cases():
        try:
            check_consistency(config_of(policy, budget))
        except ConfigError:
            refused += 1
            assert len(await run(policy, 1, budget)) == 1, policy
        else:
            ladder = policy.timeouts or ()
            if len(ladder) > 1 and min(budget, policy.call_limit) <= ladder[0]:
                assert len(await run(policy, 1, budget)) > 1, policy
    assert refused > 10
