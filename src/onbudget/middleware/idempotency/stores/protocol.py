"""What the layers need of a store, and what they keep in it."""

import logging
from collections.abc import Awaitable, Sequence
from typing import Literal, Protocol

from msgspec import Struct

from onbudget.middleware.ratelimit.bucket import Bucket

KEY_LIFETIME = 24 * 3600.0

log = logging.getLogger("onbudget.store")


class StoreError(Exception):
    """The store cannot be used at the moment. The message gives the place and the cause."""


class StoreFull(StoreError):
    """There is no room for a new key. Nothing was stored, and the stored keys still work."""


class Claim(Struct, frozen=True):
    """One request's bid for a key."""

    id: str
    """Names the record: the key, within its caller."""
    token: str
    """Names this bid. Only its holder can end a claim."""
    fingerprint: bytes
    rerun: bool
    """It may take over from the same request, if that one's process died before it answered."""
    # For operators.
    key: str
    caller: str | None
    request: str
    started: float


class Response(Struct, frozen=True):
    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes | None
    """`None` if it was too large to keep, or broke off."""


class Record(Struct, frozen=True):
    """What holds a key."""

    state: Literal["running", "unknown", "done"]
    fingerprint: bytes
    response: Response | None = None
    answered: bool = False
    """It has no response yet, but `Keys.mark_answered` was called."""


class Keys(Protocol):
    """Idempotency records. Each method blocks, is atomic, and may raise `StoreError`."""

    threads: int
    """How many calls are worth making at once."""

    def claim(self, claim: Claim) -> Record | None:
        """Take the key and return `None`, or return what holds it."""

    def renew(self, claim: Claim) -> None:
        """Show that the claim's holder lives, and put the claim back if the store has lost it.

        Called every second. A call that arrives after the claim has ended does nothing.
        """

    def mark_answered(self, claim: Claim) -> None:
        """Note that the caller is about to hear of a success. No rerun takes such a claim over."""

    def finish(self, claim: Claim, response: Response | None) -> None:
        """Keep the response, or with `None`, that the outcome is unknown.

        `None` also withdraws a response that this claim stored, as when a commit fails after it.
        """

    def release(self, claim: Claim) -> None:
        """Free the key, unless the claim has lost it or has a response."""

    def unknown(self) -> list[Claim]:
        """The claims whose outcome nobody knows."""

    def close(self) -> None: ...


class Limits(Protocol):
    """Token buckets. No method fails: a limit that cannot be shared is kept more locally."""

    def take(self, buckets: Sequence[Bucket]) -> float | Awaitable[float]:
        """Take a token from every bucket and give zero, or from none and give the wait."""

    def close(self) -> None: ...


class Outage:
    """Logs one line when a store fails and one when it is back, not one for each request."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._cause: dict[str, object] = {}

    def begin(self, cause: object) -> None:
        mine = [cause]
        if self._cause.setdefault("first", mine) is mine:  # Atomic: threads fail together.
            log.error("%s: %s", self._consequence, cause)

    def end(self) -> None:
        if self._cause.pop("first", None):
            log.info("The store works again. No longer true: %s.", self._consequence)
