"""The rules of a streamed body: what is content, how long an attempt waits for the first, and when
the stream has stalled. An adapter adds how to read a chunk, and how to hand it to the user."""

import asyncio
from collections.abc import Awaitable, Callable
from math import inf
from typing import Any, TypeVar

from onbudget.client.blocking import capped_timeout, read_due
from onbudget.client.exchange import Exchange
from onbudget.deadlines.cancel_scope import CancelScope
from onbudget.deadlines.timers import EPSILON, loop_timers
from onbudget.http.encodings import decoder
from onbudget.http.event_streams import EVENT_STREAM, EventScanner
from onbudget.retries.attempt import AttemptState
from onbudget.retries.reporting import log_failure

T = TypeVar("T")

MOST_HELD = 1024 * 1024
"""An attempt that has read this many bytes with no content ends, so that memory stays bounded."""


class StreamWatch:
    """Watches one response. Every chunk of its body goes through `hold` or `note`."""

    def __init__(
        self,
        exchange: Exchange[Any],
        status: int,
        headers: Any,
        timeout_error: type[Exception],
        *,
        decoded: bool = False,
    ) -> None:
        """`timeout_error` is what the library raises when a read times out. `decoded` means that
        the library has decompressed the chunks."""
        self._exchange, self._timeout_error = exchange, timeout_error
        self._clock, policy = exchange.call.clock, exchange.call.policy
        has_body = 200 <= status < 300 and status not in (204, 205)
        has_body = has_body and exchange.call.target[0] != "HEAD"
        self._first_limit = policy.first_chunk_timeout if has_body else None
        self._stall_limit = policy.stall_timeout or inf
        self.read_limit = inf
        """A timeout for each read after the attempt, if the library can no longer be given one."""
        self._waited, self._held = 0.0, 0
        self._scanner, self._decode = EventScanner(), None
        if headers.get("content-type", "").partition(";")[0].strip().lower() == EVENT_STREAM:
            self._decode = decoder("" if decoded else headers.get("content-encoding", ""))

    def _has_content(self, chunk: bytes) -> bool:
        if self._decode is not None:
            try:
                return sum(map(self._scanner.feed, self._decode(chunk))) > 0
            except Exception:  # Each codec has its own. The library will report the corrupt body.
                self._decode = None
        return bool(chunk)

    def begin(self, attempt: AttemptState) -> bool:
        """Returns whether `attempt` must go on, and pass chunks to `hold`."""
        if self._first_limit is None:
            return False
        attempt.content_due = attempt.started + self._first_limit
        attempt.enter("content")
        return True

    def hold(self, attempt: AttemptState, chunk: bytes | None) -> bool:
        """Note a chunk that is kept for the user, or `None` at the body's end. Returns whether
        `attempt` must read another."""
        if chunk is not None:
            self._held += len(chunk)
            if not self._has_content(chunk) and self._held < MOST_HELD:
                return True
        attempt.content_due = inf
        attempt.enter("body")
        return False

    def read_first(
        self, attempt: AttemptState, read: Callable[[], bytes | None], expired: type[Exception]
    ) -> bytearray:
        """In sync code, everything up to the first content. Raises `expired` at a cut."""
        held, waiting = bytearray(), self.begin(attempt)
        while waiting:
            capped_timeout(None, expired)  # In case we cannot reach the sockets.
            held += (chunk := read()) or b""
            waiting = self.hold(attempt, chunk)
        return held

    def read(self, read: Callable[[], bytes | None]) -> bytes | None:
        """The next chunk for the user, or `None` at the end. After an error, close the response."""
        began, due = self._start_read()
        token = read_due.set(None if due == inf else due)
        try:
            chunk = read()
        except self._timeout_error:
            self._check(self._clock() - began)
            raise
        finally:
            read_due.reset(token)
        return self._end_read(began, chunk)

    async def aread(self, read: Callable[[], Awaitable[bytes | None]]) -> bytes | None:
        began, due = self._start_read()
        try:
            chunk = await read_until(due, read, self._timeout_error)
        except self._timeout_error:
            self._check(self._clock() - began)
            raise
        return self._end_read(began, chunk)

    def _start_read(self) -> tuple[float, float]:
        self._check(0.0)
        now = self._clock()
        return now, now + min(self._stall_limit - self._waited, self.read_limit)

    def _end_read(self, began: float, chunk: bytes | None) -> bytes | None:
        # Only the time inside a read counts. The rest is the user's.
        if chunk is not None:
            self._waited += self._clock() - began
            self.note(chunk)
        return chunk

    def note(self, chunk: bytes) -> None:
        """Look at a chunk on its way to the user."""
        if self._stall_limit < inf and self._has_content(chunk):
            self._waited = 0.0

    def _check(self, waited: float) -> None:
        if self._waited + waited + EPSILON >= self._stall_limit:
            call = self._exchange.call
            call.ended_by = "stall"
            log_failure(call, self._exchange)
            raise self._exchange.limit_error(call) from None


async def read_until(due: float, read: Callable[[], Awaitable[T]], expired: type[Exception]) -> T:
    if due == inf:
        return await read()
    timers = loop_timers()
    scope = CancelScope(timers.loop)
    timer = timers.schedule(due, scope.cancel)
    try:
        return await read()
    except asyncio.CancelledError:
        if not scope.uncancel():
            raise
        raise expired("timed out") from None
    finally:
        timers.cancel(timer)
        scope.uncancel()
