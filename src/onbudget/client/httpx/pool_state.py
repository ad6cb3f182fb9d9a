"""The state of a connection pool: who gets which connection, and which ones must be closed.

Acquiring and releasing cost the same with 500 connections as with one. Nothing here does I/O or
waits, so a cancellation cannot interrupt an update, and no slot is ever lost.
"""

from __future__ import annotations

import asyncio
import math
import queue
import random
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import httpcore2

from onbudget.client.current import waiting_for_pool
from onbudget.client.pool_settings import Pool
from onbudget.deadlines.timers import Clock

HostKey: TypeAlias = tuple[bytes, bytes, int | None]
"""A URL's scheme, host and port."""
Waiter: TypeAlias = "asyncio.Queue[Slot] | queue.SimpleQueue[Slot]"
"""A call that waits for a slot, which is put in here."""

EXPECTED_STREAMS = 100
"""How many calls may wait for one new connection, until the host has given its own limit."""


@dataclass(eq=False)
class Slot:
    """An open connection, or the right to open one."""

    host: _Host
    connection: Any
    """Calls share it if it has `max_streams()`, which is `None` while that is not known."""
    last_ok: float
    """When it was opened, or last gave a whole answer."""
    expires_at: float
    users: int = 0
    set_aside: bool = False
    """It takes no more calls, but stays open as long as an idle one would."""
    address: str | None = None


class _Host:
    def __init__(self, key: HostKey) -> None:
        self.key, self.open, self.streams = key, 0, EXPECTED_STREAMS
        # These dicts serve as ordered sets.
        self.idle: dict[Slot, None] = {}
        self.aside: dict[Slot, None] = {}
        self.shared: dict[Slot, None] = {}  # In use, but HTTP/2 may take more calls.
        self.queue: dict[Waiter, None] = {}


class PoolState:
    def __init__(self, limits: Pool, clock: Clock, create: Callable[[HostKey], Any]) -> None:
        self._limits, self._clock, self._create = limits, clock, create
        # A host is forgotten once it has no slot and no call waits for it.
        self._hosts: WeakValueDictionary[HostKey, _Host] = WeakValueDictionary()
        self._slots: set[Slot] = set()
        self._idle: dict[Slot, None] = {}  # Longest idle first.
        self._lock = threading.RLock()
        self.to_close: deque[Any] = deque()
        """These have left the pool. The next call that uses the pool closes them."""

    def acquire(self, key: HostKey, since: float) -> Slot | None:
        """A slot for the host `key`, or `None` if the caller must queue. Its connection is new,
        or has answered `since` that time."""
        with self._lock:
            now = self._clock()
            expired = now - self._limits.idle_timeout
            while self._idle and (oldest := next(iter(self._idle))).last_ok <= expired:
                self._drop(oldest)
            host = self._host(key)
            return None if host.queue else self._find(host, now, since)

    @contextmanager
    def queued(self, key: HostKey, waiter: Waiter) -> Iterator[None]:
        """Hold a place in the queue while the block waits for its slot."""
        with self._lock:
            host = self._host(key)
            host.queue[waiter] = None
            self._serve(host)
        try:
            with waiting_for_pool():
                yield
        except BaseException as error:
            with self._lock:
                host.queue.pop(waiter, None)
                if not waiter.empty():  # A slot came at the last moment.
                    self.release(waiter.get_nowait(), clean=True)
            if isinstance(error, TimeoutError):
                raise httpcore2.PoolTimeout("no free connection") from None
            raise

    def release(self, slot: Slot, *, clean: bool) -> None:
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

    def _host(self, key: HostKey) -> _Host:
        return self._hosts.get(key) or self._hosts.setdefault(key, _Host(key))

    def _serve(self, host: _Host) -> None:
        while host.queue and (slot := self._find(host, self._clock(), -math.inf)):
            waiter = next(iter(host.queue))
            del host.queue[waiter]
            waiter.put_nowait(slot)

    def _find(self, host: _Host, now: float, since: float) -> Slot | None:
        slot = self._share(host, now, since) if host.shared else None
        slot = slot or self._reuse(host, now, since) or self._open(host, now)
        if slot is not None:
            slot.users += 1
            if hasattr(slot.connection, "max_streams"):
                host.shared[slot] = None
        return slot

    def _share(self, host: _Host, now: float, since: float) -> Slot | None:
        for slot in list(host.shared):
            streams = host.streams = slot.connection.max_streams() or host.streams
            spent = slot.set_aside or slot.expires_at <= now
            if streams == 1 or spent or not slot.connection.is_available():
                del host.shared[slot]
            elif slot.users < streams and slot.last_ok >= since:
                return slot
        return None

    def _reuse(self, host: _Host, now: float, since: float) -> Slot | None:
        # The most recent: it is the least likely to have been closed by the server.
        while host.idle and (slot := next(reversed(host.idle))).last_ok >= since:
            if slot.expires_at > now and slot.connection.is_available():
                del host.idle[slot], self._idle[slot]
                return slot
            self._drop(slot)
        return None

    def _open(self, host: _Host, now: float) -> Slot | None:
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
        age = limits.max_age * random.uniform(0.9, 1)
        slot = Slot(host, self._create(host.key), now, now + age)
        self._slots.add(slot)
        host.open += 1
        return slot

    def _drop(self, slot: Slot) -> None:
        self._slots.remove(slot)
        self._idle.pop(slot, None)
        slot.host.idle.pop(slot, None)
        slot.host.aside.pop(slot, None)
        slot.host.shared.pop(slot, None)
        slot.host.open -= 1
        self.to_close.append(slot.connection)
