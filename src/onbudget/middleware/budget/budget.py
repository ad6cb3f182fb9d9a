"""One request's budget. When it ends the caller gets 504, and a read's handler is cancelled.
A write's handler keeps running for `overrun` more."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Coroutine
from typing import Any, TypeVar

from onbudget.deadlines.blocks import POLL_INTERVAL, has_detached_block
from onbudget.deadlines.scope import RequestDeadline
from onbudget.deadlines.threads import waits_for_thread
from onbudget.deadlines.timers import EPSILON, Timer
from onbudget.durations import format_duration
from onbudget.http.semantics import READS
from onbudget.middleware.asgi import Message, Receive, Scope, Send, discard, has_body, header
from onbudget.middleware.budget import body_limit
from onbudget.middleware.budget.cancel_points import Handler, answer_nobody
from onbudget.middleware.budget.log_hints import for_budget
from onbudget.middleware.budget.receive_buffer import Inbox
from onbudget.middleware.context import CONTEXT, RequestContext
from onbudget.middleware.problems import send_problem

T = TypeVar("T")

WATCH_AFTER = 0.01
"""Watching for a disconnect takes a task, which a read that is answered sooner is spared."""
WATCH_WRITE_AFTER = 0.25
"""A write is watched only to learn whether callers are giving up, as they do in an overload."""
_SMALL_BODY_DIGITS = 4
CLEAN_UP = 1.0
"""A handler whose call has just failed is probably in a `finally` block. It gets this long."""
unanswered: dict["Budget", float] = {}
"""The requests of this process whose handlers have yet to answer, and when each arrived."""


class Budget(Handler):
    """The clock of one request, from its arrival to the start of its response.

    It is also the `Handler` of its own task, for an app that has no `CancelPoint`.
    """

    __slots__ = (
        "_answering",
        "_complete",
        "_heard",
        "_hearing",
        "_inbox",
        "_listeners",
        "_on_answer",
        "_overrun",
        "_receive",
        "_scope",
        "_stop_due_at",
        "_stopping",
        "_timer",
        "_timers",
        "_timing",
        "_waiting_since",
        "_watching",
        "answered_at",
        "began",
        "callers_end",
        "deadline",
        "gave_up_at",
        "handler",
        "is_read",
        "left_at_answer",
        "status",
        "stopped",
    )

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, own: float, asked: float, overrun: float
    ) -> None:
        context: RequestContext = scope[CONTEXT]
        self._timers = timers = context.timers
        Handler.__init__(self, timers.loop, scope, send)
        self._scope, self._receive, self._overrun = scope, receive, overrun
        self.handler: Handler | None = self
        """Whom to cancel. `None` while the request is in the app's own middlewares."""
        self._on_answer = context.on_answer
        self.began = now = context.arrived
        """Its arrival, moved on by the time spent waiting for its body."""
        self.is_read = scope["method"] in READS
        self.caller_deadline = now + asked
        # A write follows its route's budget alone: a hasty caller must not stop it half way.
        budget = asked if self.is_read and asked < own else own
        self.deadline = RequestDeadline(timers.clock, now + budget, budget, None, budget < own)
        self.gave_up_at: float | None = None
        """When its caller left or was given a 504, if that was before the handler answered."""
        self.stopped = False
        """We have cancelled the handler, or told it to stop. A thread of its may carry on."""
        self.status: int | None = None
        self.answered_at = self.left_at_answer = 0.0
        self._timing, self._complete, self._heard = True, False, False
        self._stop_due_at = math.inf
        self._stopping: asyncio.Task[None] | None = None
        self._listeners = 0
        self._waiting_since: float | None = None
        self._inbox: Inbox | None = None
        self._hearing: asyncio.Event | None = None
        self._answering: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        watch = WATCH_AFTER if self.is_read else WATCH_WRITE_AFTER
        self._timer: Timer = timers.schedule(
            now + (watch if watch < budget else budget), self._on_timer
        )
        unanswered[self] = now

    @property
    def expired(self) -> bool:
        """The caller has been given a 504, so the handler's own answer goes nowhere."""
        return self._answering is not None

    @property
    def overdue(self) -> bool:
        """Its budget and its overrun are both spent, and it is not in a `detached()` block."""
        return self.deadline.left() < -self._overrun and not has_detached_block(self.deadline)

    @property
    def stop_is_due(self) -> bool:
        return self._stopping is not None and not self._is_protected()

    @property
    def lost_its_body(self) -> bool:
        inbox = self._inbox
        return self.gave_up_at is not None and bool(inbox and inbox.gone and not inbox.body_read)

    async def secure_body(self) -> None:
        """A server drops the unread body of a caller that has left, which would stop a write at
        the point where it comes to read it. So the start of it is read at once."""
        scope, inbox = self._scope, self._open_inbox()
        if header(scope, b"expect") or body_limit.may_refuse(scope):
            return
        # A small body is nearly always in the first message, which spares a task. The sender of
        # any other may be waiting for an early response.
        if 0 < len(header(scope, b"content-length") or b"") <= _SMALL_BODY_DIGITS:
            inbox.put_back(await self.receive())
        if not inbox.body_read and self._watching is None:
            self._watching = self._spawn(self._watch())

    async def receive(self) -> Message:
        inbox = self._open_inbox()
        listening = inbox.body_delivered
        self._listeners += listening
        try:
            message = await (inbox.get() if inbox.body_read else self.pause_while(inbox.get()))
            if message["type"] == "http.disconnect":
                self._caller_left()
                if listening and not (self.is_read or self._complete):
                    await self._hold_back_disconnect()
                while listening and self._timing and self._is_protected():
                    await asyncio.sleep(POLL_INTERVAL)
                self._heard = self._heard or listening
            return message
        finally:
            self._listeners -= listening

    async def pause_while(self, wait: Awaitable[T]) -> T:
        """The clock stands still while we wait for a body, be it this request's or that of an
        upload ahead of it. `read_timeout` bounds that."""
        if self.gave_up_at is not None or self._waiting_since is not None:
            return await wait
        self._waiting_since = since = self._timers.clock()
        try:
            return await wait
        finally:
            self._waiting_since = None
            waited = self._timers.clock() - since
            self.deadline.at += waited
            self.began += waited

    async def _hold_back_disconnect(self) -> None:
        """Django's views and Starlette's streams stop at the news, so a write hears it only when
        it has finished or is being stopped. Once it is streaming, it has `overrun` for that."""
        while not (self._complete or self.stopped):
            if self._hearing is None or self._hearing.is_set():
                self._hearing = asyncio.Event()
            if self._timing:
                await self._hearing.wait()
                continue
            try:
                await asyncio.wait_for(self._hearing.wait(), min(self._overrun, 1e9))
            except TimeoutError:
                return

    def send(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status, self.answered_at = message["status"], self._timers.clock()
            self.left_at_answer = self.deadline.at - self.answered_at
            self.stop_timer()
        elif not message.get("more_body"):
            self._complete = True
            if self._listeners:
                self._wake_listeners()
        return self._send(message) if self._answering is None else discard(message)

    def stop_timer(self) -> None:
        """Stop timing. Streams and background tasks run on, free of the deadline."""
        if not self._timing:
            return
        self._timing = False
        del unanswered[self]
        self._timers.cancel(self._timer)
        if self._stopping is not None:
            self._stopping.cancel()
            self._stopping = None
        self.deadline.lift()
        if self._listeners:
            self._wake_listeners()
        if self._on_answer is not None:
            self._on_answer(self)

    def close(self) -> Awaitable[None] | None:
        """The handler has ended. Returns what is still to be sent, if anything."""
        if self._timing:
            self.stop_timer()
        if self._watching is not None:
            self._watching.cancel()
        self.handler = None  # It may be this very object, and the cycle would be costly.
        if self.cancel_called:
            self.uncancel()
        if self.status is None and self.gave_up_at is not None and not self.expired:
            return answer_nobody(self._send, 499)
        return self._answering

    def _on_timer(self) -> None:
        now = self._timers.clock()
        if self._watching is None:
            self._watching = self._spawn(self._watch())
        paused = 0.0 if self._waiting_since is None else now - self._waiting_since
        if now + EPSILON < self.deadline.at + paused:
            self._timer = self._timers.schedule(self.deadline.at + paused, self._on_timer)
            return
        self.gave_up_at = self.gave_up_at or now
        advice = for_budget(self._scope, shortened=self.deadline.shortened)
        # The 504 has a task of its own, so that it is on time whatever the handler does.
        self._answering = self._spawn(self._answer_504(advice))
        if self.is_read:
            self._begin_stop()
        else:
            self._timer = self._timers.schedule(now + self._overrun, self._begin_stop)

    async def _answer_504(self, advice: str) -> None:
        detail = f"The request ran out of its {format_duration(self.deadline.budget)} budget."
        inbox = self._open_inbox()
        owed = not self.is_read and has_body(self._scope) and not inbox.body_read

        async def send(message: Message) -> None:
            if owed and message["type"] == "http.response.body":
                # A server drops the rest of the body when the response ends. The caller has the
                # whole of this one without that, since it has a length.
                await self._send({**message, "more_body": True})
                while self._timing and not (inbox.body_read or inbox.gone):
                    await asyncio.sleep(POLL_INTERVAL)
                message = {"type": "http.response.body", "body": b""}
            await self._send(message)

        headers = [(b"connection", b"close")] if owed else []
        await send_problem(
            self._scope, send, 504, "deadline", detail, headers=headers, advice=advice
        )

    async def _watch(self) -> None:
        if await self._open_inbox().caller_leaves():
            self._caller_left()

    def _caller_left(self) -> None:
        if not self._timing or self.gave_up_at is not None:
            return
        self.gave_up_at = self._timers.clock()
        if self.is_read:
            self.deadline.at = self.gave_up_at  # For a thread, which can only be told.
            self._timers.cancel(self._timer)
            self._begin_stop()

    def _begin_stop(self) -> None:
        self._stop_due_at = self._timers.clock()
        self._stopping = self._spawn(self._stop())

    async def _stop(self) -> None:
        """Cancel the handler as soon as that leaves its clean-up alone. That may be never."""
        while not (self._heard or self._try_to_stop()):
            await asyncio.sleep(POLL_INTERVAL)

    def _try_to_stop(self) -> bool:
        handler = self.handler
        if handler is not None and waits_for_thread(handler.task):
            # Cancelling the wait would not stop the thread, but only free its slot too early.
            return False
        if self._is_protected():
            return False
        if self._listeners:
            # An app that listens for a disconnect, as Django does, cancels its handler itself.
            self.stopped = True
            self._wake_listeners()
            return False
        if handler is None or not handler.can_be_cancelled_once(self._scope):
            return False
        self.stopped = True
        handler.cancel()
        return True

    def _is_protected(self) -> bool:
        cleaning_until = min(self.deadline.clean_up_began, self._stop_due_at) + CLEAN_UP
        return self._timers.clock() < cleaning_until or has_detached_block(self.deadline)

    def _wake_listeners(self) -> None:
        if self._hearing is not None:
            self._hearing.set()

    def _open_inbox(self) -> Inbox:
        if self._inbox is None:
            self._inbox = Inbox(self._receive, read_ahead=not body_limit.may_refuse(self._scope))
        return self._inbox

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._timers.loop.create_task(work, context=contextvars.Context())
