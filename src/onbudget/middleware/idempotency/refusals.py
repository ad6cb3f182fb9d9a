"""The idempotency layer's own responses. They never suggest a step that could repeat a write."""

from onbudget.middleware.asgi import Scope, Send
from onbudget.middleware.idempotency.fingerprint import LONGEST_KEY
from onbudget.middleware.problems import DO_NOT_RETRY, send_problem

_PROBLEMS = {
    "key_missing": (400, "This request needs an Idempotency-Key header."),
    "key_malformed": (
        400,
        f"Send one Idempotency-Key of 1 to {LONGEST_KEY} printable ASCII characters.",
    ),
    "key_in_flight": (409, "The first request with this Idempotency-Key is still running."),
    "response_not_kept": (
        410,
        "The request with this Idempotency-Key ran, and was answered with status {}. That response "
        "was not kept: it was too large, was incomplete, or was dropped to save space. "
        "The request has not been run again.",
    ),
    "request_too_large": (413, "A request with an Idempotency-Key may have {} bytes at most."),
    "key_reused": (
        422,
        "This Idempotency-Key was first used with {}. This request was not run, but the first one "
        "may have taken effect. Only an exact repeat of the first request gets its response.",
    ),
    "first_attempt_failed": (
        500,
        "The request with this Idempotency-Key failed, and may have done part of its work. It has "
        "not been run again.",
    ),
    "outcome_unknown": (
        500,
        "The request with this Idempotency-Key was interrupted, and it is unknown whether it took "
        "effect. It has not been run again.",
    ),
    "store_unavailable": (503, "The Idempotency-Key cannot be recorded, so nothing was done."),
    "no_room_for_body": (503, "There is no room for the request's body, so nothing was done."),
}


class Refusal(Exception):
    """Its arguments are a key of `_PROBLEMS`, and the values to format its text with."""

    async def send(self, scope: Scope, send: Send) -> None:
        reason, *fields = self.args
        status, detail = _PROBLEMS[reason]
        await send_problem(
            scope,
            send,
            status,
            reason,
            detail.format(*fields),
            retry_after=0.05 if status == 409 else None,
            headers=[DO_NOT_RETRY] if status in (410, 500) else [],
        )
