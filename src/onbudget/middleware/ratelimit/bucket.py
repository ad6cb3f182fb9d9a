"""The token bucket. Its state is one number, its debt: the seconds until it is full again."""

from hashlib import blake2b
from typing import NamedTuple

_SLACK = 1e-6  # Sums of floats are not exact, and the last token of a burst must not be lost.


class Bucket(NamedTuple):
    tag: int
    """A 64-bit hash of its name, which is the same in every process."""
    cost: float
    """The seconds in which one token comes back."""
    depth: float
    """The debt of an empty bucket."""
    per_caller: bool = False

    @classmethod
    def of(cls, name: str, rate: float, burst: int) -> "Bucket":
        # The numbers are part of the name, so a changed limit starts with a full bucket.
        return cls(_tag(f"{name} {float(rate)} {burst}"), 1 / rate, burst / rate)

    def for_caller(self, caller: str) -> "Bucket":
        return Bucket(self.tag ^ _tag(caller), self.cost, self.depth, True)

    def wait(self, debt: float) -> float:
        """The seconds until there is a token. Zero if there is one now."""
        short = debt + self.cost - self.depth
        return short if short > _SLACK else 0.0


def _tag(name: str) -> int:
    return int.from_bytes(blake2b(name.encode(errors="surrogatepass"), digest_size=8).digest())
