"""What a failed call says about its dependency's health."""

import math

from onbudget.deadlines.scope import RequestDeadline
from onbudget.retries.call import Call


def tell_breaker(call: Call, now: float) -> None:
    last, breaker = call.attempts[-1] if call.attempts else None, call.dependency.breaker
    if last is None or last.failure is None or not call.policy.breaker:
        return
    if not last.failure.unhealthy:
        if last.status is not None:  # A dependency that can answer 429 is up.
            breaker.succeeded()
        return
    # The dependency knows our deadline, and may report it just before we do.
    reported = last.status is not None and (
        last.status == 504 or call.ends - now < (call.ends - last.started) / 10
    )
    if (reported or (last.cut and call.ended_by == "budget")) and _had_too_little_time(call):
        return
    call.dependency.in_flight.discard(call)
    breaker.failed(
        now,
        call.target if last.failure.sent else None,
        call.longest_wait() if reported or last.failure.timed_out else math.inf,
        others_in_flight=bool(call.dependency.in_flight),
    )


def _had_too_little_time(call: Call) -> bool:
    """Whether a deadline left the call so little time that its failure proves nothing.

    Three quarters of its total is enough. So is a quarter of this service's own budget.
    """
    given = call.ends - call.started
    if call.ends_by != "budget" or given >= 0.75 * call.policy.call_limit:
        return False
    limit = call.limiting_scope
    own = isinstance(limit, RequestDeadline) and not limit.shortened
    return not (limit is not None and own and given >= limit.budget / 4)
