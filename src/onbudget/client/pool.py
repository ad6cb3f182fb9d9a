"""The state of a connection pool: who gets which connection, and which ones must be closed.

Acquiring and releasing cost the same with 500 connections as with one. Nothing here does I/O or
waits, so a cancellation cannot interrupt an update, and no slot is ever lost.
"""

from __future__ import annotations

import math
import random
import threading
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from onbudget.client.pool_settings import Pool
from onbudget.deadlines.timers import Clock


class Connection(Protocol):
    def is_idle(self) -> bool: ...
    def is_available(self) -> bool: ...


C = TypeVar("C", bound=Connection)

EXPECTED_STREAMS = 100
"""How many calls may wait for one new connection, until the host has given its own limit."""


@dataclass(eq=False)
class Slot(Generic[C]):
    """An open connection, or the right to open one."""

    host: _Host[C]
    connection: C
    last_ok: float
    """When it was opened, or last gave a whole answer."""
    expires_at: float
    users: int = 0
    set_aside: bool = False
    """It takes no more calls, but stays open as long as an idle one would."""
    address: str | None = None


@dataclass(eq=False)
class Waiter(Generic[C]):
    """A place in the queue for one host. `wake` is called once it holds a slot."""

    host: _Host[C]
    wake: Callable[[], object]
    slot: Slot[C] | None = None


class _Host(Generic[C]):
    def __init__(self, key: Hashable, create: Callable[[], C]) -> None:
        self.key, self.create = key, create
        self.open, self.streams = 0, EXPECTED_STREAMS
        # These dicts serve as ordered sets.
        self.idle: dict[Slot[C], None] = {}
        self.aside: dict[Slot[C], None] = {}
        self.shared: dict[Slot[C], None] = {}  # In use, but HTTP/2 may take more calls.
        self.queue: dict[Waiter[C], None] = {}


class PoolState(Generic[C]):
    def __init__(
        self, limits: Pool, clock: Clock, max_streams: Callable[[C], int | None] | None = None
    ) -> None:
        """With `max_streams`, calls share connections. It says how many calls one takes at once,
        or `None` while that is not known yet."""
        self._limits, self._clock, self._max_streams = limits, clock, max_streams
        self._hosts: dict[Hashable, _Host[C]] = {}
        self._slots: set[Slot[C]] = set()
        self._idle: dict[Slot[C], None] = {}  # Longest idle first.
        self._lock = threading.RLock()
        self.to_close: deque[C] = deque()
        """These have left the pool. The next call that uses the pool closes them."""

    def acquire(self, key: Hashable, create: Callable[[], C], since: float) -> Slot[C] | None:
        """A slot for the host `key`, or `None` if the caller must queue. Its connection is new,
        or has answered `since` that time."""
        with self._lock:
            now = self._clock()
            expired = now - self._limits.idle_timeout
            while self._idle and (oldest := next(iter(self._idle))).last_ok <= expired:
                self._drop(oldest)
            host = self._host(key, create)
            slot = None if host.queue else self._find(host, now, since)
            self._forget_if_unused(host)
            return slot

    def queue(
        self, key: Hashable, create: Callable[[], C], wake: Callable[[], object]
    ) -> Waiter[C]:
        with self._lock:
            waiter = Waiter(self._host(key, create), wake)
            waiter.host.queue[waiter] = None
            self._serve(waiter.host)
            return waiter

    def leave(self, waiter: Waiter[C]) -> None:
        """Give up a place in the queue, and the slot if one came at the last moment."""
        with self._lock:
            waiter.host.queue.pop(waiter, None)
            if waiter.slot is not None:
                self.release(waiter.slot, clean=True)
            self._forget_if_unused(waiter.host)

    def release(self, slot: Slot[C], *, clean: bool) -> None:
        """`clean` is false if a request failed or was left unfinished. The connection then takes
        no more calls, over HTTP/2 too: it may be dead, or lead to a replica that hangs."""
        with self._lock:
            host, now, limits = slot.host, self._clock(), self._limits
            slot.users -= 1
            if clean:
                slot.last_ok = now
            else:
                slot.expires_at = now
            if slot not in self._slots:
                return
            if slot.users:
                self._serve(host)
                return
            host.shared.pop(slot, None)
            if slot.expires_at > now and slot.connection.is_idle():
                (host.aside if slot.set_aside else host.idle)[slot] = self._idle[slot] = None
            else:
                self._drop(slot)
            self._serve(host)
            if limits.max_open is not None:
                for other in list(self._hosts.values()):
                    self._serve(other)
            if len(host.idle) + len(host.aside) > limits.max_idle_per_host:
                self._drop(next(iter(host.aside or host.idle)))
            if len(self._idle) > limits.max_idle:
                self._drop(next(iter(self._idle)))

    def clear(self) -> None:
        with self._lock:
            for slot in list(self._slots):
                self._drop(slot)

    def _host(self, key: Hashable, create: Callable[[], C]) -> _Host[C]:
        return self._hosts.get(key) or self._hosts.setdefault(key, _Host(key, create))

    def _serve(self, host: _Host[C]) -> None:
        while host.queue and (slot := self._find(host, self._clock(), -math.inf)):
            waiter = next(iter(host.queue))
            del host.queue[waiter]
            waiter.slot = slot
            waiter.wake()

    def _find(self, host: _Host[C], now: float, since: float) -> Slot[C] | None:
        slot = self._share(host, now, since) if host.shared else None
        slot = slot or self._reuse(host, now, since) or self._open(host, now)
        if slot is not None:
            slot.users += 1
            if self._max_streams is not None:
                host.shared[slot] = None
        return slot

    def _share(self, host: _Host[C], now: float, since: float) -> Slot[C] | None:
        assert self._max_streams is not None
        for slot in list(host.shared):
            streams = host.streams = self._max_streams(slot.connection) or host.streams
            spent = slot.set_aside or slot.expires_at <= now
            if streams == 1 or spent or not slot.connection.is_available():
                del host.shared[slot]
            elif slot.users < streams and slot.last_ok >= since:
                return slot
        return None

    def _reuse(self, host: _Host[C], now: float, since: float) -> Slot[C] | None:
        # The most recent: it is the least likely to have been closed by the server.
        while host.idle and (slot := next(reversed(host.idle))).last_ok >= since:
            if slot.expires_at > now and slot.connection.is_available():
                del host.idle[slot], self._idle[slot]
                return slot
            self._drop(slot)
        return None

    def _open(self, host: _Host[C], now: float) -> Slot[C] | None:
        limits = self._limits
        if host.open >= limits.max_per_host:
            if not (host.aside or host.idle):
                return None
            self._drop(next(iter(host.aside or host.idle)))
        if limits.max_open is not None and len(self._slots) >= limits.max_open:
            if not self._idle:
                return None
            self._drop(next(iter(self._idle)))
        # Up to a tenth early, so that connections opened together are not replaced together.
        slot = Slot(host, host.create(), now, now + limits.max_age * random.uniform(0.9, 1))
        self._hosts[host.key] = host
        self._slots.add(slot)
        host.open += 1
        return slot

    def _drop(self, slot: Slot[C]) -> None:
        self._slots.remove(slot)
        self._idle.pop(slot, None)
        slot.host.idle.pop(slot, None)
        slot.host.aside.pop(slot, None)
        slot.host.shared.pop(slot, None)
        slot.host.open -= 1
        self.to_close.append(slot.connection)
        self._forget_if_unused(slot.host)

    def _forget_if_unused(self, host: _Host[C]) -> None:
        if not (host.open or host.queue) and self._hosts.get(host.key) is host:
            del self._hosts[host.key]
