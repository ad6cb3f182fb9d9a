"""The settings of a connection pool."""

from dataclasses import dataclass

from onbudget.durations import Duration, Seconds, to_seconds
from onbudget.retries.policy import to_count


@dataclass(frozen=True, init=False)
class Pool:
    """How connections are kept.

    Args:
        max_idle: Idle connections kept in all.
        max_idle_per_host: Idle connections kept for one host.
        idle_timeout: How long one may sit idle. Keep it under the server's own figure.
        max_per_host: Connections open to one host. More calls wait, within their time.
        max_open: Connections open in all.
        max_age: When a connection is replaced, so that new instances get traffic.
        tcp_keepalive: The silence after which TCP checks that the peer is still there.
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
