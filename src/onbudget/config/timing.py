"""How long a call can take under a policy, and how many of its attempts can run."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from onbudget.retries.attempt import AttemptState
from onbudget.retries.call import SHORTEST_ATTEMPT, Call
from onbudget.retries.dependency import Dependency
from onbudget.retries.policy import Policy

LONGEST_PAUSES, SHORTEST_PAUSES = 0.0, 1.0
"""The two ends of the jitter, as the `draw` of `Policy.pause_before`."""


class Period(NamedTuple):
    """An attempt or a pause, in seconds from the start of its call."""

    name: str
    start: float
    end: float


def timeline(policy: Policy, jitter: float) -> Iterator[Period]:
    """Run a call that never gets an answer through the client's own rules, without waiting."""

    class FixedJitterCall(Call):
        def _draw_backoff(self, attempt: AttemptState) -> float:
            return policy.pause_before(attempt.number + 1, jitter)

    now = 0.0
    dependency = Dependency("", policy)
    call = FixedJitterCall(policy, dependency, lambda: now, header_limit=policy.header_limit)
    call.first_chunk_limit = policy.first_chunk_timeout
    while attempt := call.begin(now):
        end = attempt.next_check(now)
        while end < math.inf and not call.prepare_cut(attempt, end):
            end = attempt.next_check(end)
        yield Period(f"attempt {attempt.number}", now, end)
        if policy.hedge and policy.timeouts:
            now += policy.timeouts[attempt.number - 1]
            if now <= end and now < math.inf and call.pay_for_next(attempt, now, now):
                continue
        if end < math.inf:
            call.cut(attempt, end)
        if attempt.pause is None:
            return
        if (now := end + attempt.pause) > end:
            yield Period("backoff", end, now)


def longest_call(policy: Policy) -> float:
    """A limit that holds for a call whose attempts all time out, whatever the jitter is."""
    first_chunk = policy.first_chunk_timeout or math.inf
    if not policy.timeouts and policy.header_timeout is None and first_chunk == math.inf:
        return policy.call_limit
    waiting = sum(policy.timeouts or ()) or policy.max_attempts * policy.header_limit
    waiting = min(waiting, policy.max_attempts * first_chunk)
    # A hedge starts without a pause, unless another timeout has cut the attempt before it.
    if not (policy.hedge and max(policy.timeouts or ()) <= min(policy.header_limit, first_chunk)):
        waiting += policy.total_backoff(policy.max_attempts)
    return round(min(waiting, policy.call_limit), 9)


def most_attempts(policy: Policy, limit: float) -> int:
    """How many attempts can start within `limit`, if they fail at once and the pauses are short."""

    def is_too_late(attempt: int) -> bool:
        start = policy.total_backoff(attempt) / 2
        if policy.hedge and policy.timeouts:  # A rung may come sooner than the end of a pause.
            rungs = enumerate(policy.timeouts[: attempt - 1], 2)
            start = sum(min(rung, policy.pause_before(n, SHORTEST_PAUSES)) for n, rung in rungs)
        return round(limit - start, 9) < SHORTEST_ATTEMPT

    return bisect_left(range(1, min(policy.max_attempts, 2**62) + 1), True, key=is_too_late)


def most_slow_attempts(policy: Policy, limit: float) -> int:
    """How many rungs of a ladder can start within `limit`, if every attempt times out."""
    periods = timeline(replace(policy, total=limit), SHORTEST_PAUSES)
    return sum(period.name != "backoff" for period in periods)
