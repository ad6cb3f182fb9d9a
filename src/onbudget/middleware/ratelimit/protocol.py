"""What the rate limit needs of a store."""

from collections.abc import Awaitable, Sequence
from typing import Protocol

from onbudget.middleware.ratelimit.bucket import Bucket


class BucketStore(Protocol):
    """No method fails. If a store cannot share its buckets, it keeps them locally."""

    def take(self, buckets: Sequence[Bucket]) -> float | Awaitable[float]:
        """Take a token from every bucket and return 0. Or take none, and return the wait."""

    def close(self) -> None: ...
