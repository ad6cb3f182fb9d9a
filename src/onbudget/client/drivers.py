"""Make one attempt after another. The async and the sync driver differ only in how they wait."""

import asyncio
import time
from typing import TypeVar

from onbudget.client.hedging import run_hedged
from onbudget.client.observation import Trace, log_failure, measure, start_trace
from onbudget.client.work import (
    AsyncWork,
    Setback,
    SyncWork,
    Work,
    blame,
    give_up,
    judge,
    renew_until,
)
from onbudget.core.alarms import Alarms
from onbudget.core.attempt import Attempt
from onbudget.core.call import SHORTEST_ATTEMPT, Call
from onbudget.core.deadline import Interruption, current
from onbudget.core.errors import ConfigError
from onbudget.core.health import tell_breaker
from onbudget.core.policy import Policy
from onbudget.telemetry import metrics
from onbudget.telemetry.providers import tracer_provider

T = TypeVar("T")


class _Watch(Interruption):
    """Interrupts an attempt when it is due."""

    __slots__ = ("_alarm", "_alarms", "_attempt", "_call")

    def start(self, alarms: Alarms, call: Call, attempt: Attempt) -> None:
        self._alarms, self._call, self._attempt = alarms, call, attempt
        self._alarm = alarms.set(attempt.next_check(attempt.started), self._ring)

    def _ring(self) -> None:
        now = self._call.clock()
        if self._call.is_due(self._attempt, now):
            self.strike()
        else:
            self._alarm = self._alarms.set(self._attempt.next_check(now), self._ring)

    def stop(self) -> bool:
        """True if the attempt was interrupted, and by this watch alone."""
        self._alarms.cancel(self._alarm)
        return self.struck and self.withdraw()


async def run_async(call: Call, work: AsyncWork[T], alarms: Alarms) -> T:
    trace = start_trace(provider, call, work) if (provider := tracer_provider()) else None
    send = work.send if trace is None else trace.around(work.send, blocking=False)
    try:
        if call.policy.hedge:
            return await run_hedged(call, work, send)
        watch = _Watch(alarms.loop)
        now = call.started
        while attempt := call.begin(now):
            token = current.set(attempt)
            watch.start(alarms, call, attempt)
            try:
                result = await send(attempt)
            except asyncio.CancelledError:
                if not watch.stop():
                    raise
                setback: Setback | None = Setback(call.cut(attempt, call.clock()))
            except Exception as error:
                # A cancellation stays one, though the clean-up after it failed.
                if watch.cancelled_by_others():
                    raise
                if (setback := blame(call, work, attempt, error)) is None:
                    raise
            else:
                if (setback := judge(call, work, attempt, result)) is None:
                    return result
            finally:
                watch.stop()
                current.reset(token)
                attempt.lift()
            assert setback is not None
            if setback.pause is None:
                return give_up(call, work, setback)
            if setback.result is not None:
                await work.discard(result)
            await asyncio.sleep(setback.pause)
            if work.needs_renewal():
                await renew_until(work, call.ends)
            now = call.clock()
        return give_up(call, work, None)
    except asyncio.CancelledError as cancellation:
        _leave_word(call, work, cancellation)
        raise
    finally:
        _finish(call, work, trace)


def _leave_word(call: Call, work: Work[T], cancellation: asyncio.CancelledError) -> None:
    """The scope whose deadline this is may interrupt the call just before its own watch would."""
    now = call.clock()
    if call.ends_by == "budget" and call.ends - now < SHORTEST_ATTEMPT and not call.answered:
        for attempt in call.attempts:
            if attempt.failure is None:
                call.cut(attempt, max(now, call.ends))
        call.ended_by = call.ended_by or "budget"
        tell_breaker(call, now)
        vars(cancellation)["onbudget_error"] = work.own_error(call)


def run_sync(call: Call, work: SyncWork[T]) -> T:
    trace = start_trace(provider, call, work) if (provider := tracer_provider()) else None
    send = work.send if trace is None else trace.around(work.send, blocking=True)
    try:
        now = call.started
        while attempt := call.begin(now):
            token = current.set(attempt)
            try:
                result = send(attempt)
            except Exception as error:
                if (setback := blame(call, work, attempt, error)) is None:
                    raise
            else:
                if (setback := judge(call, work, attempt, result)) is None:
                    return result
            finally:
                current.reset(token)
                attempt.lift()
            if setback.pause is None:
                return give_up(call, work, setback)
            if setback.result is not None:
                work.discard(result)
            time.sleep(setback.pause)
            if work.needs_renewal():
                work.renew()
            now = call.clock()
        return give_up(call, work, None)
    finally:
        _finish(call, work, trace)


def _finish(call: Call, work: Work[T], trace: Trace | None) -> None:
    call.leave()
    work.ended(call)
    if call.ended_by is not None:
        log_failure(call, work)
    if trace is not None:
        trace.end()
    if metrics.wanted():
        measure(call, work)


def refuse_hedge(policy: Policy) -> None:
    if policy.hedge:
        raise ConfigError(
            "A hedged policy runs attempts side by side, which sync code cannot do. "
            "Use AsyncClient or an async function, or leave hedge out."
        )
