"""What a failed call says about its dependency's health."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from onbudget.core.deadline import RequestScope

if TYPE_CHECKING:
    from onbudget.core.call import Call


def patience(call: Call) -> float:
    """The longest that this call can wait for an answer."""
    ladder = sum(call.policy.timeouts or ()) or call.policy.header_timeout or math.inf
    return min(call.ends - call.started, ladder, call.library_timeout)


def tell_breaker(call: Call, now: float) -> None:
    """Report what the last attempt of a failed call says about the dependency's health."""
    last, breaker = call.attempts[-1] if call.attempts else None, call.dependency.breaker
    if last is None or last.failure is None or not call.policy.breaker:
        return
    if not last.failure.counts:
        if last.status is not None:  # It is up, if it can answer 429.
            breaker.succeeded()
        return
    # The dependency knows our deadline, and may report it just before we do.
    reported = last.status is not None and (
        last.status == 504 or call.ends - now < (call.ends - last.started) / 10
    )
    if (reported or (last.cut and call.ended_by == "budget")) and _was_hurried(call):
        return
    call.leave()
    breaker.failed(
        now,
        call.target if last.failure.sent else None,
        patience(call) if reported or last.failure.timed_out else math.inf,
        others_in_flight=bool(call.dependency.in_flight),
    )


def _was_hurried(call: Call) -> bool:
    """Whether a deadline left the call too little time to say anything of the dependency.

    It had enough with most of its total, or with a fair part of this service's own budget.
    """
    given = call.ends - call.started
    if call.ends_by != "budget" or given >= 0.75 * call.policy.call_limit:
        return False
    limit = call.limiting_scope
    own = isinstance(limit, RequestScope) and not limit.shortened
    return not (limit is not None and own and given >= limit.budget / 4)
