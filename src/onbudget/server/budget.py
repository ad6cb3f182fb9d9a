"""The budget layer. Reads are cancelled; writes are told."""

import asyncio
import contextvars
import math
from collections.abc import Awaitable, Coroutine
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
    send_problem,
)
from onbudget.server.inbox import Inbox
from onbudget.server.threads import waits_for_thread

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
            await self._app(scope, budget.receive, budget.send)
        except asyncio.CancelledError:
            if not budget.withdraw():
                raise
        finally:
            deadline.current.reset(token)
            if answering := budget.close():
                await answering


class Budget(deadline.Interruption):
    """The clock of one request, from its arrival to the start of its response."""

    __slots__ = (
        "_alarm",
        "_alarms",
        "_answering",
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
        "began",
        "callers_end",
        "deadline",
        "gave_up_at",
        "is_read",
        "left_at_answer",
        "status",
    )

    def __init__(
        self, scope: Scope, receive: Receive, send: Send, own: float, asked: float, overrun: float
    ) -> None:
        visit: Visit = scope[VISIT]
        self._alarms = timers = visit.alarms
        deadline.Interruption.__init__(self, timers.loop)
        now = visit.arrived
        self._scope, self._receive, self._send, self._overrun = scope, receive, send, overrun
        self._on_answer = visit.on_answer
        self.is_read = scope["method"] in READS
        self.callers_end = now + asked
        # A write follows its route's budget alone: a hasty caller must not stop it half way.
        budget = asked if self.is_read and asked < own else own
        self.deadline = deadline.RequestScope(timers.clock, now, budget)
        self.began = now
        """Its arrival, moved on by the time spent waiting for its body."""
        self.gave_up_at: float | None = None
        """When its caller left or was given a 504, if that was before the handler answered."""
        self.status: int | None = None
        self.left_at_answer = 0.0
        self._timing = True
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

    async def receive(self) -> Message:
        inbox = self._inbox = self._inbox or Inbox(self._receive)
        if not inbox.body_read and not self.is_read:
            return await self._receive_body(inbox)
        self._listeners += 1
        try:
            message = await inbox.get()
            if message["type"] == "http.disconnect" and self._timing:
                self._caller_left()
                if not self.is_read:
                    # Django cancels its view on a disconnect, so a write hears of it later.
                    await self._may_hear().wait()
            return message
        finally:
            self._listeners -= 1

    def _may_hear(self) -> asyncio.Event:
        self._hearing = self._hearing or asyncio.Event()
        return self._hearing

    async def _receive_body(self, inbox: Inbox) -> Message:
        """The clock stands still while we wait for the caller. `read_timeout` bounds that."""
        if self.expired or self._waiting_since is not None:
            return await inbox.get()
        self._waiting_since = since = self._alarms.clock()
        try:
            return await inbox.get()
        finally:
            self._waiting_since = None
            waited = self._alarms.clock() - since
            self.deadline.at += waited
            self.began += waited

    def send(self, message: Message) -> Awaitable[None]:
        if self._timing and message["type"] == "http.response.start":
            self.status, self.left_at_answer = message["status"], self.deadline.left()
            self.stand_down()
        return self._send(message) if self._answering is None else discard(message)

    def stand_down(self) -> None:
        """Stop timing. Streams and background tasks run on, free of the deadline."""
        if not self._timing:
            return
        self._timing = False
        self._alarms.cancel(self._alarm)
        self.deadline.lift()
        if self._hearing is not None:
            self._hearing.set()
        if self._on_answer is not None:
            self._on_answer(self)

    def close(self) -> asyncio.Task[None] | None:
        """The handler has ended. Returns the 504, if that is still on its way out."""
        if self._timing:
            self.stand_down()
        if self._watching is not None:
            self._watching.cancel()
        if self.struck:
            self.withdraw()
        return self._answering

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
            self._cancel()
        else:
            self._alarm = self._alarms.set(now + self._overrun, self._cancel)

    async def _watch(self) -> None:
        self._inbox = self._inbox or Inbox(self._receive)
        if await self._inbox.caller_leaves():
            self._caller_left()

    def _caller_left(self) -> None:
        if not self._timing or self.gave_up_at is not None:
            return
        self.gave_up_at = self._alarms.clock()
        if self.is_read:
            self.deadline.at = self.gave_up_at  # For a thread, which can only be told.
            self._alarms.cancel(self._alarm)
            # By way of an alarm, since the task to be cancelled may be the one that is running.
            self._alarm = self._alarms.set(self.deadline.at, self._cancel)

    def _cancel(self) -> None:
        if self._listeners and not self._may_hear().is_set():
            # An app that listens for a disconnect stops its handler itself. Were Django
            # cancelled instead, it would leave its view running in a task of its own.
            self._may_hear().set()
            later = WIND_DOWN
        elif waits_for_thread(self.task):
            # Cancelling the wait would not stop the thread, but only free its slot too early.
            later = THREAD_POLL
        else:
            self.strike()
            return
        self._alarm = self._alarms.set(self._alarms.clock() + later, self._cancel)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._alarms.loop.create_task(work, context=contextvars.Context())
