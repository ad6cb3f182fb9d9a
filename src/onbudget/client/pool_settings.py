"""The settings of a connection pool."""

import socket
from dataclasses import dataclass

from onbudget.durations import Duration, Seconds, to_seconds
from onbudget.retries.policy import to_count


@dataclass(frozen=True, init=False)
class Pool:
    """How a client keeps its connections.

    Args:
        max_idle: The most idle connections that are kept, for all hosts together.
        max_idle_per_host: The most idle connections that are kept for one host.
        idle_timeout: How long a connection may be idle. Keep it below the server's own timeout.
        max_per_host: The most open connections to one host. Further calls wait for one.
        max_open: The most open connections, for all hosts together.
        max_age: The age at which a connection is replaced, so that new replicas get traffic.
        tcp_keepalive: How long a connection is silent before TCP checks that it still works.
    """

    max_idle: int
    max_idle_per_host: int
    idle_timeout: Seconds
    max_per_host: int
    max_open: int | None
    max_age: Seconds
    tcp_keepalive: Seconds

    def __init__(
        self,
        *,
        max_idle: int = 200,
        max_idle_per_host: int = 50,
        idle_timeout: Duration = 50.0,
        max_per_host: int = 500,
        max_open: int | None = None,
        max_age: Duration = 300.0,
        tcp_keepalive: Duration = 30.0,
    ) -> None:
        vars(self).update(
            max_idle=to_count(max_idle, "max_idle", least=0),
            max_idle_per_host=to_count(max_idle_per_host, "max_idle_per_host", least=0),
            idle_timeout=to_seconds(idle_timeout, "idle_timeout"),
            max_per_host=to_count(max_per_host, "max_per_host"),
            max_open=None if max_open is None else to_count(max_open, "max_open"),
            max_age=to_seconds(max_age, "max_age", zero=False),
            tcp_keepalive=to_seconds(tcp_keepalive, "tcp_keepalive", zero=False),
        )


def keepalive_options(limits: Pool) -> list[tuple[int, int, int]]:
    """Socket options for TCP keep-alive, under the names that this system has for them."""
    seconds = max(round(min(limits.tcp_keepalive, 32767)), 1)
    names = ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL")
    return [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
        (socket.IPPROTO_TCP, getattr(socket, name), seconds)
        for name in names
        if hasattr(socket, name)
    ]
