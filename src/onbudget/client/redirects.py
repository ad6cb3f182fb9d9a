"""One request of the user's, with the redirects that follow it."""

from math import inf
from typing import Any
from urllib.parse import urlsplit

from onbudget.client.state import ClientState
from onbudget.deadlines.timers import Clock
from onbudget.retries.policy import Policy, fit_library_timeout

REDIRECTS = (301, 302, 303, 307, 308)


class RedirectChain:
    """One request of the user's. Each hop of a redirect is a call, and they share one total."""

    def __init__(
        self,
        client_state: ClientState,
        policy: Policy,
        clock: Clock,
        *,
        streamed: bool,
        follows_redirects: bool,
    ) -> None:
        self.client_state, self.policy, self.clock = client_state, policy, clock
        self.streamed, self.follows_redirects = streamed, follows_redirects
        self.first_origin: tuple[str, str] | None = None
        self.started: float | None = None
        self.auth: Any = None
        """What the adapter needs to run the user's auth again."""
        self.library_timeout = inf
        self.keys: dict[tuple[str, str], str] = {}
        """Our key for each method and path. A write that auth sends again must keep its key."""

    def fit_timeouts(self, longest: float, answer: float | None) -> None:
        """Make way for timeouts that the user gave the HTTP library: the longest of them, and the
        one on waiting for an answer."""
        self.policy = fit_library_timeout(self.policy, longest)
        self.library_timeout = answer or inf

    def is_first_origin(self, origin: tuple[str, str]) -> bool:
        """Whether `origin` is the one that the user called, or the same host over https."""
        first_origin = self.first_origin = self.first_origin or origin
        if origin == first_origin:
            return True
        (scheme, host, port), (home_scheme, home_host, home_port) = map(
            split_origin, (origin, first_origin)
        )
        upgraded = (home_scheme, scheme) == ("http", "https")
        return host == home_host and (upgraded or (scheme, port) == (home_scheme, home_port))

    def reads_body(self, status: int) -> bool:
        """Whether the attempt includes the body. One that the user streams is theirs."""
        return not self.streamed or (self.follows_redirects and status in REDIRECTS)


def split_origin(origin: tuple[str, str]) -> tuple[str, str, int]:
    scheme, server = origin[0], urlsplit(f"//{origin[1]}")
    return scheme, server.hostname or "", server.port or (443 if scheme == "https" else 80)
