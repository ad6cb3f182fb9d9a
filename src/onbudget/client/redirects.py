"""What the requests of one redirect chain share."""

from dataclasses import dataclass
from math import inf
from typing import Any, TypeAlias
from urllib.parse import urlsplit

from onbudget.client.state import ClientState
from onbudget.retries.policy import Policy, fit_library_timeout

Origin: TypeAlias = tuple[str, str]
"""A scheme, and a host with its port if the URL has one."""

REDIRECTS = (301, 302, 303, 307, 308)


@dataclass(eq=False)
class RedirectChain:
    """The user's request and the redirects that follow it. Each is a call, within one total."""

    client: ClientState
    policy: Policy
    streamed: bool
    follows_redirects: bool
    first_origin: Origin | None = None
    started: float | None = None
    auth: Any = None
    """What the adapter needs to run the user's auth again."""
    library_timeout: float = inf
    keys: dict[tuple[str, str], str] | None = None
    """Our key for each method and path. A write that auth sends again must keep its key."""

    def fit_timeouts(self, longest: float, read: float | None) -> None:
        """Keep our defaults from cutting the timeouts that the user gave to the HTTP library."""
        self.policy = fit_library_timeout(self.policy, longest)
        self.library_timeout = read or inf

    def reads_body(self, status: int) -> bool:
        """Whether the attempt includes the body. It does not if the user streams that."""
        return not self.streamed or (self.follows_redirects and status in REDIRECTS)


def is_same_service(first: Origin, other: Origin) -> bool:
    """Whether `other` is the origin that the user called, or the same host over https."""
    old, new = split_origin(first), split_origin(other)
    return old == new or (old[0], new[0], new[1]) == ("http", "https", old[1])


def split_origin(origin: Origin) -> tuple[str, str, int]:
    scheme, server = origin[0], urlsplit(f"//{origin[1]}")
    return scheme, server.hostname or "", server.port or (443 if scheme == "https" else 80)
