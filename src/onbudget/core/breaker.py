"""The circuit breaker: stop calling a dependency that fails everything."""

STREAK = 50
"""Failed calls in a row that open it. A dependency that fails half never gets there by chance."""
PATIENCE = 2.0
"""How long a streak must last while other calls are in flight: failures are often quicker than
answers, so the answers may be on their way."""
PROBE_EVERY = 1.0


class Breaker:
    """One origin's breaker.

    While open it lets one call through each `PROBE_EVERY`, by the clock. Nothing waits for a
    probe to report back, so one that hangs or is cancelled cannot leave the breaker stuck.
    """

    __slots__ = ("_next_probe", "_since", "_streak", "open")

    def __init__(self) -> None:
        self.open = False
        self._streak = 0
        self._since = 0.0
        self._next_probe = 0.0

    def admits(self, now: float) -> bool:
        if not self.open:
            return True
        if now < self._next_probe:
            return False
        self._next_probe = now + PROBE_EVERY
        return True

    def succeeded(self) -> None:
        self._streak = 0
        self.open = False

    def failed(self, now: float, *, others_in_flight: bool) -> None:
        if self._streak == 0:
            self._since = now
        self._streak += 1
        convinced = not others_in_flight or now - self._since >= PATIENCE
        if self._streak >= STREAK and convinced and not self.open:
            self.open = True
            self._next_probe = now + PROBE_EVERY
