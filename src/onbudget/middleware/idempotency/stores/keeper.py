"""Use a store's keys from the event loop, which must never wait on a disk or a socket.

What the store fails to take, such as the response of a write that has run, stays in a backlog and
is tried again. No new claim is made before the backlog is through, which also bounds it.
"""

import asyncio
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from onbudget.deadlines.threads import InternalExecutor
from onbudget.middleware.idempotency.stores.protocol import (
    Claim,
    Keys,
    Outage,
    Record,
    Response,
    StoreError,
    StoreFull,
    log,
)

BEAT = 1.0
_REPORT_FULL_EVERY = 60.0

Change = Callable[[], None]


class Keeper:
    def __init__(self, keys: Keys, beat: float = BEAT) -> None:
        self._keys, self._beat = keys, beat
        self._pool = InternalExecutor(keys.threads, "onbudget-keys")
        self._outage = Outage("Writes with an Idempotency-Key get 503")
        self._reported_full = -math.inf
        self._held: dict[str, Claim] = {}
        self._backlog: deque[Change] = deque()
        self._last_change: dict[str, threading.Event] = {}
        self._catching_up = threading.Lock()
        self._tending = threading.Lock()

    async def claim(self, claim: Claim, patience: float) -> Record | None:
        """As `Keys.claim`, or `TimeoutError`. After any error the claim is void."""
        # Whoever comes second, the grant or our giving up, has to release the key.
        first = threading.Lock()
        loop = asyncio.get_running_loop()
        try:
            async with asyncio.timeout(patience):
                return await loop.run_in_executor(self._pool, self._claim, claim, first)
        except (TimeoutError, asyncio.CancelledError):
            if not first.acquire(blocking=False):
                self.release(claim)
            raise

    def mark_answered(self, claim: Claim) -> asyncio.Future[None]:
        """This, `finish` and `release` take effect whether or not their future is waited for.

        Those of one claim reach the store in the order in which they were called.
        """
        return self._submit(claim, partial(self._keys.mark_answered, claim))

    def finish(self, claim: Claim, response: Response | None) -> asyncio.Future[None]:
        return self._submit(claim, partial(self._finish, claim, response))

    def release(self, claim: Claim) -> asyncio.Future[None]:
        return self._submit(claim, partial(self._release, claim))

    def report_slow(self, seconds: float) -> None:
        self._outage.begin(f"the store gave no answer in {seconds * 1000:.0f} ms")

    async def flush(self) -> None:
        """Store the outcomes so far, and stay open."""

        def store_all(changes: list[threading.Event]) -> None:
            for made in changes:
                made.wait()
            with suppress(StoreError):
                self._catch_up()

        if self._last_change or self._backlog:
            await asyncio.to_thread(store_all, list(self._last_change.values()))

    def close(self) -> None:
        """Blocks, while the last outcomes are stored."""
        self._pool.shutdown()
        with suppress(StoreError):
            self._catch_up()
        with self._catching_up:
            self._backlog.clear()
            self._held.clear()
            self._keys.close()

    def _submit(self, claim: Claim, change: Change) -> asyncio.Future[None]:
        earlier, made = self._last_change.get(claim.token), threading.Event()

        def make_in_turn() -> None:
            try:
                if earlier is not None:  # The pool started it before this one, so it will end.
                    earlier.wait()
                self._make(change)
            finally:
                made.set()

        def forget(_: object) -> None:
            if self._last_change.get(claim.token) is made:
                del self._last_change[claim.token]

        try:
            stored = asyncio.get_running_loop().run_in_executor(self._pool, make_in_turn)
        except RuntimeError:  # The handler has outlived the server. Its outcome stays unknown.
            return asyncio.ensure_future(asyncio.sleep(0))
        self._last_change[claim.token] = made
        stored.add_done_callback(forget)
        return asyncio.shield(stored)

    def _claim(self, claim: Claim, first: threading.Lock) -> Record | None:
        self._catch_up()
        try:
            record = self._keys.claim(claim)
        except StoreFull as error:
            # Not an `Outage`: each key that expires would end it, and the next would begin it.
            if (now := time.monotonic()) > self._reported_full + _REPORT_FULL_EVERY:
                self._reported_full = now
                log.error("Writes with a new Idempotency-Key get 503: %s", error)
            raise
        except StoreError as error:
            self._outage.begin(error)
            self._put_off(partial(self._release, claim))  # It may have been granted all the same.
            raise
        if record is None:
            self._held[claim.token] = claim
            if first.acquire(blocking=False):
                self._outage.end()
                self._keep_tending()
            else:
                self._make(partial(self._release, claim))
        return record

    def _finish(self, claim: Claim, response: Response | None) -> None:
        self._keys.finish(claim, response)
        self._held.pop(claim.token, None)

    def _release(self, claim: Claim) -> None:
        self._keys.release(claim)
        self._held.pop(claim.token, None)

    def _make(self, change: Change) -> None:
        if self._backlog:
            self._put_off(change)
            return
        try:
            change()
        except StoreError as error:
            self._outage.begin(error)
            self._put_off(change)

    def _put_off(self, change: Change) -> None:
        self._backlog.append(change)
        self._keep_tending()

    def _catch_up(self) -> None:
        if not self._backlog:
            return
        if not self._catching_up.acquire(timeout=self._beat):
            raise StoreError("The store is still out of reach.")
        try:
            while self._backlog:
                self._backlog[0]()
                self._backlog.popleft()
        finally:
            self._catching_up.release()

    def _keep_tending(self) -> None:
        if (self._held or self._backlog) and self._tending.acquire(blocking=False):
            threading.Thread(target=self._tend, name="onbudget-claims", daemon=True).start()

    def _tend(self) -> None:
        """In a thread, so that a handler which blocks the event loop keeps its claim."""
        try:
            while self._held or self._backlog:
                older = self._held.copy()
                time.sleep(self._beat)
                for token in older.keys() & self._held.copy().keys():
                    with suppress(StoreError):
                        self._keys.renew(older[token])
                with suppress(StoreError):
                    self._catch_up()
        finally:
            self._tending.release()
        self._keep_tending()
