"""The budget layer. Reads are cancelled; writes are told."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Coroutine
from contextlib import suppress
from typing import Any

from onbudget.core import deadline
from onbudget.core.alarms import TICK, Alarm
from onbudget.core.durations import format_duration
from onbudget.core.settings import RequestSettings
from onbudget.core.wire import INBOUND_DEADLINES, READS, read_deadline
from onbudget.server.asgi import (
    VISIT,
    App,
    Message,
    Receive,
    Scope,
    Send,
    Visit,
    discard,
    header,
    send_problem,
)
from onbudget.server.inbox import Inbox
from onbudget.server.threads import stuck, waits_for_thread
from onbudget.telemetry.logs import logger

WATCH_AFTER = 0.01
"""Watching for a disconnect takes a task, which a read that is answered sooner is spared."""
WATCH_WRITE_AFTER = 0.25
"""A write is watched only to learn whether callers are giving up, as they do in an overload."""
THREAD_POLL = 0.02
WIND_DOWN = 0.5


class BudgetLayer:
    def __init__(self, app: App, settings: RequestSettings) -> None:
        self._app = app
        self._settings = settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit: Visit = scope[VISIT]
        if visit.outer is not None and visit.outer.budget is not None:
            visit.outer.budget.stand_down()
        own = visit.route.settings.budget
        own = self._settings.budget if own is None else own
        asked = math.inf
        for name, value in scope["headers"]:
            if name in INBOUND_DEADLINES:
                asked = min(asked, read_deadline(name, value))
        if own <= 0 or asked <= 0:
            detail = "The deadline had passed before the request could start."
            await send_problem(scope, send, 504, "deadline", detail)
            return

        visit.budget = budget = Budget(scope, receive, send, own, asked, self._settings.overrun)
        token = deadline.current.set(budget.deadline)
        try:
            if not budget.is_read and _body_is_coming(scope):
                await budget.secure_body()
            await self._app(scope, budget.receive, budget.send)
        except asyncio.CancelledError:
            if not budget.withdraw():
                raise
        except Exception:
            if not budget.expired:
                raise
            # The server would close the connection, which may be serving another request by now.
            logger.exception("A handler failed after its caller had been given a 504.")
        finally:
            deadline.current.reset(token)
            if answering := budget.close():
                await answering


def _body_is_coming(scope: Scope) -> bool:
    return header(scope, b"content-length") not in (None, b"0") and not header(scope, b"expect")


class Budget(deadline.Interruption):
    """The clock of one request, from its arrival to the start of its response."""

    __slots__ = (
        "_alarm",
        "_alarms",
        "_answering",
        "_complete",
        "_hearing",
        "_inbox",
        "_listeners",
        "_on_answer",
        "_overrun",
        "_receive",
        "_scope",
        "_send",
        "_timing",
        "_waiting_since",
        "_watching",
        "answered_at",
        "began",
        "callers_end",
        "deadline",
        "gave_up_at",
        "is_read",
        "left_at_answer",
        "status",
        "stopped",
    )

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, own: float, asked: float, overrun: float
    ) -> None:
        visit: Visit = scope[VISIT]
        self._alarms = timers = visit.alarms
        deadline.Interruption.__init__(self, timers.loop)
        self._scope, self._receive, self._send, self._overrun = scope, receive, send, overrun
        self._on_answer = visit.on_answer
        self.began = now = visit.arrived
        """Its arrival, moved on by the time spent waiting for its body."""
        self.is_read = scope["method"] in READS
        self.callers_end = now + asked
        # A write follows its route's budget alone: a hasty caller must not stop it half way.
        budget = asked if self.is_read and asked < own else own
        self.deadline = deadline.RequestScope(timers.clock, now, budget, budget < own)
        self.gave_up_at: float | None = None
        """When its caller left or was given a 504, if that was before the handler answered."""
        self.stopped = False
        """We have cancelled the handler, or told it to stop. A thread of its may carry on."""
        self.status: int | None = None
        self.answered_at = self.left_at_answer = 0.0
        self._timing, self._complete = True, False
        self._listeners = 0
        self._waiting_since: float | None = None
        self._inbox: Inbox | None = None
        self._hearing: asyncio.Event | None = None
        self._answering: asyncio.Task[None] | None = None
        self._watching: asyncio.Task[None] | None = None
        watch = WATCH_AFTER if self.is_read else WATCH_WRITE_AFTER
        self._alarm: Alarm = timers.set(now + (watch if watch < budget else budget), self._ring)

    @property
    def expired(self) -> bool:
        """The caller has been given a 504, so the handler's own answer goes nowhere."""
        return self._answering is not None

    async def secure_body(self) -> None:
        """A server drops the unread body of a caller that has left, which would stop a write at
        the point where it comes to read it. So the start of it is taken at once."""
        self._open_inbox().put_back(await self.receive())

    async def receive(self) -> Message:
        inbox = self._open_inbox()
        listening = inbox.body_read
        self._listeners += listening
        try:
            message = await (inbox.get() if listening else self._wait_for_body(inbox))
            if message["type"] == "http.disconnect":
                self._caller_left()
                if listening and not (self.is_read or self._complete):
                    await self._hold_back_disconnect()
            return message
        finally:
            self._listeners -= listening

    async def _wait_for_body(self, inbox: Inbox) -> Message:
        """The clock stands still while we wait for the caller. `read_timeout` bounds that."""
        if self.gave_up_at is not None or self._waiting_since is not None:
            return await inbox.get()
        self._waiting_since = since = self._alarms.clock()
        try:
            return await inbox.get()
        finally:
            self._waiting_since = None
            waited = self._alarms.clock() - since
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
            self.status, self.answered_at = message["status"], self._alarms.clock()
            self.left_at_answer = self.deadline.at - self.answered_at
            self.stand_down()
        elif not message.get("more_body"):
            self._complete = True
            if self._listeners:
                self._wake_listeners()
        return self._send(message) if self._answering is None else discard(message)

    def stand_down(self) -> None:
        """Stop timing. Streams and background tasks run on, free of the deadline."""
        if not self._timing:
            return
        self._timing = False
        self._alarms.cancel(self._alarm)
        self.deadline.lift()
        if self._listeners:
            self._wake_listeners()
        if self._on_answer is not None:
            self._on_answer(self)

    def close(self) -> Awaitable[None] | None:
        """The handler has ended. Returns what is still to be sent, if anything."""
        if self._timing:
            self.stand_down()
        if self._watching is not None:
            stuck.discard(self)
            self._watching.cancel()
        if self.struck:
            self.withdraw()
        if self.status is None and self.gave_up_at is not None and not self.expired:
            return self._answer_nobody()
        return self._answering

    async def _answer_nobody(self) -> None:
        """Middleware further out takes the lack of a response for a fault."""
        with suppress(OSError):
            await self._send({"type": "http.response.start", "status": 499, "headers": []})
            await self._send({"type": "http.response.body", "body": b""})

    def _ring(self) -> None:
        now = self._alarms.clock()
        if self._watching is None:
            self._watching = self._spawn(self._watch())
        paused = 0.0 if self._waiting_since is None else now - self._waiting_since
        if now + TICK < self.deadline.at + paused:
            self._alarm = self._alarms.set(self.deadline.at + paused, self._ring)
            return
        self.gave_up_at = self.gave_up_at or now
        # The 504 has a task of its own, so that it is on time whatever the handler does.
        detail = f"The request ran out of its {format_duration(self.deadline.budget)} budget."
        self._answering = self._spawn(
            send_problem(self._scope, self._send, 504, "deadline", detail)
        )
        if self.is_read:
            self._stop()
        else:
            self._alarm = self._alarms.set(now + self._overrun, self._stop)

    async def _watch(self) -> None:
        if await self._open_inbox().caller_leaves():
            self._caller_left()

    def _caller_left(self) -> None:
        if not self._timing or self.gave_up_at is not None:
            return
        self.gave_up_at = self._alarms.clock()
        if self.is_read:
            self.deadline.at = self.gave_up_at  # For a thread, which can only be told.
            self._alarms.cancel(self._alarm)
            # By way of an alarm, since the task to be cancelled may be the one that is running.
            self._alarm = self._alarms.set(self.deadline.at, self._stop)

    def _stop(self, told: bool = False) -> None:
        if waits_for_thread(self.task):
            if self._alarms.clock() >= (self.gave_up_at or math.inf) + self._overrun:
                stuck.add(self)
            # Cancelling the wait would not stop the thread, but only free its slot too early.
            self._alarm = self._alarms.set(self._alarms.clock() + THREAD_POLL, self._stop)
            return
        self.stopped = True
        if self._listeners and not told:
            # An app that listens for a disconnect stops its handler itself. Were Django
            # cancelled instead, it would leave its view running in a task of its own.
            self._wake_listeners()
            later = self._alarms.clock() + WIND_DOWN
            self._alarm = self._alarms.set(later, lambda: self._stop(told=True))
        else:
            self.strike()

    def _wake_listeners(self) -> None:
        if self._hearing is not None:
            self._hearing.set()

    def _open_inbox(self) -> Inbox:
        self._inbox = self._inbox or Inbox(self._receive)
        return self._inbox

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._alarms.loop.create_task(work, context=contextvars.Context())
