"""urllib3's pools, under any `HTTPAdapter` that is mounted, with our connections in them."""

import functools
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import urllib3
from requests.adapters import HTTPAdapter

from onbudget.client.pool_settings import Pool
from onbudget.client.requests.sockets import Connection, with_deadlines

if TYPE_CHECKING:
    from urllib3.connectionpool import HTTPConnectionPool as _Base
else:
    _Base = object

before_sending: ContextVar[Callable[[Any], None] | None] = ContextVar(
    "onbudget.before_sending", default=None
)
"""Set during an attempt. It is called with the timeout that the adapter gave to urllib3."""

_ONCE = urllib3.Retry(0, read=False)  # What requests uses when it is given no `max_retries`.


def adopt(adapter: HTTPAdapter, limits: Pool) -> None:
    """Outside our attempts, as in another session, the adapter goes on working as before."""
    if "get_connection_with_tls_context" in vars(adapter):
        return

    def find_and_adopt(*args: Any, **options: Any) -> Any:
        pool: Any = type(adapter).get_connection_with_tls_context(adapter, *args, **options)
        if isinstance(pool, urllib3.HTTPConnectionPool) and not isinstance(pool, _Pool):
            base: type = type(pool)
            pool.__class__ = _pool_class(base, limits)
        return pool

    adapter.get_connection_with_tls_context = find_and_adopt  # type: ignore[method-assign]


@functools.lru_cache(maxsize=32)
def _pool_class(base: type, limits: Pool) -> type:
    return type(base.__name__, (_Pool, base), {"limits": limits})


def _close_all(connections: deque[Connection]) -> None:
    for connection in connections:
        connection.close()


class _Pool(_Base):
    limits: Pool

    @property
    def ConnectionCls(self) -> type:
        # Looked up each time, since tools such as vcrpy replace urllib3's for a while.
        return with_deadlines(vars(self).get("ConnectionCls") or super().ConnectionCls, self.limits)

    @ConnectionCls.setter
    def ConnectionCls(self, chosen: type) -> None:
        vars(self)["ConnectionCls"] = chosen

    def _get_conn(self, *args: Any, **options: Any) -> Any:
        if self._aside:
            self._close_aside(keep=self.limits.max_idle_per_host)
        connection = super()._get_conn(*args, **options)
        if isinstance(connection, Connection):
            return connection
        connection.close()  # It was opened before the pool was ours.
        return self._new_conn()

    def _put_conn(self, conn: Any) -> None:
        if not (isinstance(conn, Connection) and conn.set_aside):
            super()._put_conn(conn)
            return
        self._aside.append(conn)
        if self.block:  # A blocking pool needs its slot back.
            super()._put_conn(None)

    @functools.cached_property
    def _aside(self) -> deque[Connection]:
        aside: deque[Connection] = deque()
        weakref.finalize(self, _close_all, aside)
        return aside

    def _close_aside(self, keep: int) -> None:
        with suppress(IndexError):  # It is empty, or another thread has just emptied it.
            while len(self._aside) > keep or self._aside[0].has_idled_too_long():
                self._aside.popleft().close()

    def close(self) -> None:
        self._close_aside(keep=0)
        super().close()

    def urlopen(self, *args: Any, **options: Any) -> Any:
        if (callback := before_sending.get()) is not None:
            # The adapter's own retries would multiply ours, and their pauses ignore the deadline.
            options["retries"] = _ONCE
            callback(options.get("timeout"))
        return super().urlopen(*args, **options)
