"""Say which limit ended a call, and how each of its attempts failed."""

from onbudget.deadlines.timers import EPSILON
from onbudget.durations import format_duration
from onbudget.outcomes import Limit
from onbudget.retries.call import Call

_ENDINGS: dict[Limit, str] = {
    "ladder": "ran out of its ladder of timeouts",
    "headers": "got no response headers in time",
    "attempts": "failed on its last attempt",
    "quota": "failed, and the retry quota is empty",
    "breaker": "was stopped by the circuit breaker: the dependency has been failing every call",
    "concurrency": "was not sent: max_concurrency calls are in flight already",
    "pool": "found no free connection in the pool",
    "write": "failed, and a write that may have been sent is repeated only under a key",
    "body": "failed, and its body cannot be sent again",
    "told": "failed, and the dependency said not to retry",
    "below": "failed, and a call inside it was retried already or is not safe to repeat",
}


def describe_failure(call: Call, subject: str) -> str:
    lines = [f"{subject} {_ending(call)}."]
    for attempt in call.attempts:
        reason = attempt.failure.reason if attempt.failure else "no failure"
        note = (
            " (all that was left)" if attempt.cut and attempt.ended + EPSILON >= call.ends else ""
        )
        lines.append(f"  attempt {attempt.number}: {reason}{note}")
    if len(lines) > 12:
        lines[6:-5] = [f"  ... and {len(lines) - 11} more"]
    return "\n".join(lines)


def _ending(call: Call) -> str:
    if call.ended_by == "budget" and call.limiting_scope is not None:
        return f"ran out of its {format_duration(call.limiting_scope.budget)} budget"
    if call.ended_by == "total":
        return f"ran out of its total of {format_duration(call.policy.call_limit)}"
    return _ENDINGS[call.ended_by or "attempts"]
