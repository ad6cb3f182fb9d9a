"""The rules of a call: when an attempt is cut, whether another follows, and why the call ended.

Nothing here waits. The drivers, sync and async, sleep and send, and ask this class what to do.
"""

from __future__ import annotations

import math
import random
from collections.abc import Iterator
from typing import Literal, TypeAlias

from onbudget.core.alarms import TICK, Clock
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.breaker import Target
from onbudget.core.deadline import current, current_request
from onbudget.core.dependency import Dependency
from onbudget.core.endings import Limit
from onbudget.core.health import patience, tell_breaker
from onbudget.core.policy import DEFAULT_OPENING_TIMEOUT, Policy

SHORTEST_ATTEMPT = 0.001
"""An attempt with less time than this is not started: its deadline header would read zero."""
MAX_TROUBLED = 256
"""The failed calls that a scope remembers. A long loop must not keep every one."""
MAX_POLLS = 10
FIRST_POLL_AFTER = 0.05
"""How often, and how soon, a call asks again for the result of a write that we hung up on."""

# The system's source, so that forked workers differ and `random.seed` does not line them up.
draw = random.SystemRandom().random

Repeat: TypeAlias = Literal["always", "keyed", "unsent", "never"]
"""When a call may be sent again: it is safe to; under a key that we made for it; only if it has
not been sent; or not at all, since its body can be read but once."""

_NO_MORE = ("told", "quota", "below")


class Call:
    """One call, from its first attempt to its end. `ended_by` names the limit that ended it."""

    __slots__ = (
        "answered",
        "attempts",
        "clock",
        "dependency",
        "ended_by",
        "ends",
        "ends_by",
        "header_limit",
        "library_timeout",
        "limiting_scope",
        "policy",
        "polls",
        "repeat",
        "scope",
        "started",
        "target",
        "told",
    )

    def __init__(
        self,
        policy: Policy,
        dependency: Dependency,
        clock: Clock,
        repeat: Repeat = "always",
        header_limit: float = math.inf,
        spent: float = 0.0,
        target: Target = ("", ""),
        library_timeout: float = math.inf,
    ) -> None:
        """`spent` is how much of the total has gone already, on the hops before a redirect.
        `library_timeout` is how long the user told the HTTP library to wait for an answer."""
        self.target, self.library_timeout = target, library_timeout
        self.polls = 0
        self.policy = policy
        self.dependency = dependency
        self.clock = clock
        self.repeat = repeat
        self.header_limit = header_limit
        self.attempts: list[Attempt] = []
        self.ended_by: Limit | None = None
        self.answered = self.told = False
        self.scope = scope = current.get()
        if repeat != "always":
            for outer in self._outer_attempts():
                outer.writes += 1
                outer.at = outer.latest  # Nothing can follow it now, so its rung does not cut.
        self.started = now = clock()
        total = policy.call_limit - spent
        # Noted now, since a scope that has ended no longer says when it would have.
        self.limiting_scope = limit = None if scope is None else scope.tightest()
        budget = math.inf if limit is None else limit.at - limit.clock()
        self.ends_by: Limit = "budget" if budget <= total else "total"
        self.ends = now + (budget if budget <= total else total)

    def extend(self, policy: Policy) -> None:
        """Go on under a policy that differs only by a longer total, and has no ladder."""
        now, longer = self.clock(), policy.call_limit - self.policy.call_limit
        if self.ends_by == "total":
            budget = math.inf if self.scope is None else now + self.scope.left()
            self.ends_by = "budget" if budget <= self.ends + longer else "total"
            self.ends = min(budget, self.ends + longer)
        self.policy, self.header_limit, attempt = policy, policy.header_limit, self.attempts[-1]
        attempt.at = attempt.latest = self.ends
        attempt.header_limit = self.header_limit

    def begin(self, now: float) -> Attempt | None:
        """The next attempt, or `None` if a limit forbids it."""
        if self.ends - now < SHORTEST_ATTEMPT - TICK:
            self.ended_by = self.ends_by
            return None
        made = len(self.attempts)
        if not made and not self._admit(now):
            return None
        attempt = Attempt(self.clock, now, made + 1, self.ends, self.scope)
        attempt.header_limit = self.header_limit
        self.attempts.append(attempt)
        if rungs := self.policy.timeouts:
            step = made - self.polls  # A poll stays on the rung of the attempt before it.
            if (latest := now + sum(rungs[step:])) < self.ends:
                attempt.at = attempt.latest = latest
            rung = now + rungs[step]
            # The pause is drawn only if it could matter: nearly every call ends before its rung.
            tight = self.ends - rung < self.policy.longest_pause(made + 2) + SHORTEST_ATTEMPT
            resume = rung + self._pause(attempt) if tight else rung
            if not (self.policy.hedge or self._obstacle(attempt, now, resume)):
                attempt.at = rung
            attempt.budget = attempt.at - now
        return attempt

    def _admit(self, now: float) -> bool:
        dependency, policy = self.dependency, self.policy
        dependency.in_flight.add(self)
        if policy.max_concurrency and len(dependency.in_flight) > policy.max_concurrency:
            self.ended_by = "concurrency"
        elif (
            dependency.breaker.open
            and policy.breaker
            and not dependency.breaker.admits(now, self.target, patience(self))
        ):
            self.ended_by = "breaker"
        return self.ended_by is None

    def opening_timeout(self, attempt: Attempt, written: float | None) -> float | None:
        """The limit on connecting or on TLS, for a step that starts now. The default applies only
        if an equally long retry can follow."""
        if written is not None:
            return written
        now, default = self.clock(), DEFAULT_OPENING_TIMEOUT
        retry_ends = now + 2 * default + self.policy.longest_pause(attempt.number + 1)
        return None if self._obstacle(attempt, now, retry_ends, sent=False) else default

    def reusable_since(self, attempt: Attempt) -> float:
        """A pooled connection serves `attempt` only if it has answered since this instant.

        One that has been idle since before a failure may be dead too, or lead to the same replica.
        """
        broken = self.dependency.replicas.broken_at
        if attempt.number == 1:
            return broken
        return max(broken, self.attempts[attempt.number - 2].started)

    def is_due(self, attempt: Attempt, now: float) -> bool:
        """Whether the wait for `attempt` ends now.

        At a rung it ends only if another attempt will follow, which is then paid for. Otherwise
        the attempt keeps the rest of the ladder's time.
        """
        at_rung = now + TICK >= attempt.at and attempt.at < attempt.latest and not attempt.followed
        if at_rung and not self.follow(attempt, now, now + self._pause(attempt)):
            attempt.at = attempt.latest
        due = now + TICK >= attempt.next_check(now)
        if due and now + TICK < attempt.at and self.policy.header_timeout is None:
            # The default header timeout cuts only if an equally long retry can follow.
            retry_ends = now + self._pause(attempt) + attempt.header_limit
            if not (attempt.followed or self.follow(attempt, now, retry_ends)):
                attempt.header_limit = math.inf
                return False
        return due

    def follow(self, attempt: Attempt, now: float, resume: float) -> bool:
        """Pay for an attempt to start at `resume`, after or beside one that reached its rung."""
        # One that is still queued for the pool would only be followed to the back of the queue.
        if attempt.phase == "pool" or self._obstacle(attempt, now, resume):
            return False
        self._pay(attempt)
        return True

    def cut(self, attempt: Attempt, now: float) -> float | None:
        """`attempt` was given up when due. The pause before the next, or `None` for no next."""
        attempt.cut = True
        self._record(attempt, attempt.timeout(now), now)
        if attempt.phase == "pool":
            self.ended_by = "pool"
        elif now + TICK >= self.ends:
            self.ended_by = self.ends_by
        elif now + TICK >= attempt.latest:
            self.ended_by = "ladder"
        elif (pause := self._retry(attempt, now)) is not None:
            return pause
        else:
            self.ended_by = "headers" if attempt.header_limit < attempt.budget else "ladder"
        return None

    def failed(self, attempt: Attempt, failure: Failure, now: float) -> float | None:
        """`attempt` met `failure`. The pause before the next, or `None` for no next."""
        self._record(attempt, failure, now)
        return self._retry(attempt, now)

    def _record(self, attempt: Attempt, failure: Failure, now: float) -> None:
        attempt.failure, attempt.ended = failure, now
        self.told = self.told or failure.final
        if failure.counts:
            self.dependency.replicas.failed(attempt, failure, now)
        self._report_trouble()

    def _retry(self, attempt: Attempt, now: float) -> float | None:
        assert attempt.failure is not None
        if attempt is not self.attempts[-1]:
            return None  # A hedge has taken its place already.
        if attempt.failure.key_in_use and (pause := self._poll(attempt, now)) is not None:
            return pause
        pause = max(self._pause(attempt), attempt.failure.retry_after)
        if not attempt.followed:
            self.ended_by = self._obstacle(attempt, now, now + pause)
            if self.ended_by:
                return None
            self._pay(attempt)
        return pause

    def _poll(self, attempt: Attempt, now: float) -> float | None:
        """The pause before we ask again for the result of a write that we cut, if we do.

        Without our cut the call would still be waiting for it, so this uses up no attempt.
        """
        assert attempt.failure is not None
        if self.polls == MAX_POLLS or self.policy.hedge or self.told:
            return None
        if not any(each.cut and each.failure and each.failure.sent for each in self.attempts):
            return None
        left = attempt.latest - now
        pause = max(min(FIRST_POLL_AFTER * 2**self.polls, left / 2), attempt.failure.retry_after)
        pause = min(pause, left * 0.8)  # To wait for longer would be to give up on the write.
        if left - pause < FIRST_POLL_AFTER:
            return None
        if attempt.latest < self.ends:
            self.ends, self.ends_by = attempt.latest, "ladder"
        self.polls += 1
        return pause

    def _obstacle(
        self, attempt: Attempt, now: float, resume: float, *, sent: bool = True
    ) -> Limit | None:
        """What keeps another attempt from following this one at `resume`, if anything.
        `sent` is what to assume of an attempt that has not failed yet."""
        failure, dependency = attempt.failure, self.dependency
        if self.told:
            return "told"
        if attempt.number - self.polls >= self.policy.max_attempts:
            return "attempts"
        if self.repeat in ("unsent", "never") and (sent if failure is None else failure.sent):
            if self.repeat == "never":
                return "body"
            if failure is None or not failure.invited:
                return "write"
        if attempt.writes or (attempt.troubled and _any_retried(attempt.troubled)):
            return "below"
        if self.ends - resume < SHORTEST_ATTEMPT - TICK:
            return self.ends_by
        breaker = dependency.breaker
        if breaker.open and self.policy.breaker and breaker.blocks(self.target, patience(self)):
            return "breaker"
        earns = self.policy.retry_quota
        invited = failure is not None and failure.invited and earns > 0
        if earns < math.inf and not dependency.quota.available(now, invited=invited):
            return "quota"
        return None

    def _pay(self, attempt: Attempt) -> None:
        attempt.followed = True
        if self.policy.retry_quota < math.inf:
            self.dependency.quota.spend()

    def _pause(self, attempt: Attempt) -> float:
        # Drawn once, so that what is foreseen at the start is what happens at the rung.
        if attempt.pause is None:
            attempt.pause = self.policy.pause_before(attempt.number + 1, draw())
        return attempt.pause

    def succeeded(self, attempt: Attempt, now: float) -> None:
        attempt.ended = now
        dependency = self.dependency
        dependency.quota.earn(self.policy.retry_quota)
        dependency.breaker.succeeded()
        dependency.replicas.successes += 1
        self.answered, self.ended_by = True, None
        scope = self.scope
        while scope is not None:
            if scope.troubled:
                scope.troubled.discard(self)
            scope = scope.parent

    def gave_up(self, now: float) -> None:
        """The call ended on a failure. It counts against the dependency if that is at fault."""
        self._report_trouble()
        if self.repeat != "always" and not self.may_have_sent():
            for outer in self._outer_attempts():
                outer.writes -= 1
        if request := current_request():
            request.failed_at = request.clock()
        tell_breaker(self, now)

    def leave(self) -> None:
        """The call is no longer in flight, however it ended."""
        self.dependency.in_flight.discard(self)

    def _outer_attempts(self) -> Iterator[Attempt]:
        scope = self.scope
        while scope is not None:
            if isinstance(scope, Attempt):
                yield scope
            scope = scope.parent

    def _report_trouble(self) -> None:
        scope = self.scope
        while scope is not None:
            if scope.troubled is not None and len(scope.troubled) < MAX_TROUBLED:
                scope.troubled.add(self)
            scope = scope.parent

    def may_have_sent(self, besides: Attempt | None = None) -> bool:
        others = (attempt for attempt in self.attempts if attempt is not besides)
        return any(attempt.failure is None or attempt.failure.sent for attempt in others)

    def retries_spent(self) -> bool:
        """Whether our own caller should be told not to retry.

        Not when its deadline ended the call: with more time, a retry of its own may succeed.
        """
        retried = len(self.attempts) > 1 and self.ended_by not in (None, "budget", "pool")
        return retried or self.ended_by in _NO_MORE


def _any_retried(calls: set[Call]) -> bool:
    """Whether repeating the code around these failing calls would multiply their attempts."""
    return any(len(call.attempts) > 1 or call.ended_by in _NO_MORE for call in tuple(calls))
