"""What a driver needs from the thing that it runs, and the steps that all drivers share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Collection
from typing import ClassVar, Generic, NamedTuple, TypeVar, cast

from onbudget.core.alarms import alarms
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.call import Call
from onbudget.core.deadline import Interruption, noted
from onbudget.core.endings import story
from onbudget.core.errors import CircuitOpen, DeadlineExceeded, Error, PoolFull

T = TypeVar("T")


class OwnErrors(NamedTuple):
    """The classes of the errors that our limits raise."""

    late: type[Error] = DeadlineExceeded
    late_unsent: type[Error] = DeadlineExceeded
    pool_wait: type[Error] = PoolFull
    too_many: type[Error] = PoolFull
    circuit_open: type[Error] = CircuitOpen

    @classmethod
    def of(cls, read: type, connect: type, pool: type, refused: type) -> "OwnErrors":
        """Classes that can also be caught as one HTTP library's own."""

        def blend(*bases: type) -> type:
            return type(bases[0].__name__, bases, {"__module__": "onbudget"})

        return cls(
            blend(DeadlineExceeded, read),
            blend(DeadlineExceeded, connect),
            blend(PoolFull, DeadlineExceeded, pool),
            blend(PoolFull, refused),
            blend(CircuitOpen, refused),
        )


class Work(ABC, Generic[T]):
    """A function or a request. It translates results and errors, and decides nothing."""

    __slots__ = ()
    errors: ClassVar[OwnErrors] = OwnErrors()
    instrumentation: ClassVar[tuple[str, ...]] = ()
    """The modules of OpenTelemetry's instrumentation for its HTTP library."""

    @abstractmethod
    def subject(self, *, redacted: bool = False) -> str:
        """What messages call it, with no password or query. `redacted` also hides ids."""

    @abstractmethod
    def blame(self, error: Exception, attempt: Attempt) -> Failure | None:
        """The failure that `error` stands for, or `None` to let it pass straight through."""

    def judge(self, result: T, attempt: Attempt) -> Failure | None:
        """The failure that `result` stands for, or `None` if it is the answer."""
        return None

    def is_answer(self, error: Exception) -> bool:
        """Whether an error that passes through shows that the dependency is up."""
        return False

    def explain(self, error: Exception, call: Call) -> Exception:
        """The error that the last attempt met, ready to be raised."""
        error.add_note(story(call, self.subject()))
        return error

    def own_error(self, call: Call) -> Error:
        """The error for a call that one of our limits ended."""
        late = self.errors.late if call.may_have_sent() else self.errors.late_unsent
        limit = call.ended_by or "budget"
        kind: type[Error] = {
            "breaker": self.errors.circuit_open,
            "concurrency": self.errors.too_many,
            "pool": self.errors.pool_wait,
        }.get(limit, late)
        return kind(story(call, self.subject()), limit=limit, attempts=call.attempts)

    def needs_renewal(self) -> bool:
        """Whether `renew` has work to do before a further attempt."""
        return False

    def is_write(self) -> bool:
        """Whether one attempt can change what another is told."""
        return False

    def labels(self) -> dict[str, str | int]:
        """OpenTelemetry's attributes for it. They are few, so that they can label a metric."""
        return {}

    def location(self) -> tuple[str, str]:
        """A request's scheme, and its path with the ids hidden."""
        return "", ""

    def ended(self, call: Call) -> None:
        """The call is over, however it went."""
        return


class AsyncWork(Work[T]):
    __slots__ = ()

    @abstractmethod
    def send(self, attempt: Attempt) -> Awaitable[T]: ...

    async def discard(self, result: T) -> None:
        """Release a result that nobody will get."""

    async def renew(self) -> None:
        """Get ready for a further attempt. It runs in the caller's own task."""


class SyncWork(Work[T]):
    __slots__ = ()

    @abstractmethod
    def send(self, attempt: Attempt) -> T: ...

    def discard(self, result: T) -> None:
        """Release a result that nobody will get."""

    def renew(self) -> None:
        """Get ready for a further attempt."""


class Setback(NamedTuple):
    """An attempt that failed: with a `result` such as a 503, an `error`, or cut with neither."""

    pause: float | None
    """The wait before the next attempt, or `None` if none follows."""
    result: object = None
    error: Exception | None = None


async def renew_until(
    work: AsyncWork[T], end: float, running: Collection[asyncio.Task[T]] = ()
) -> bool:
    """Renew `work`, unless `end` comes first, or one of the `running` attempts ends."""
    timers = alarms()
    interruption, active = Interruption(timers.loop), True

    def interrupt(_: object = None) -> None:
        if active:  # A task's callback may be on its way already when it is removed.
            interruption.strike()

    alarm = timers.set(end, interrupt)
    for task in running:
        task.add_done_callback(interrupt)
    try:
        await work.renew()
    except asyncio.CancelledError:
        if not interruption.withdraw():
            raise
        return False
    finally:
        active = False
        interruption.withdraw()
        timers.cancel(alarm)
    return True


def judge(
    call: Call, work: Work[T], attempt: Attempt, result: T, *, overtaking: bool = False
) -> Setback | None:
    """Account for an attempt that returned. `None` means that the call has succeeded."""
    failure = work.judge(result, attempt)
    if overtaking and failure is None and (attempt.status or 0) >= 400 and work.is_write():
        # Such as the 404 of a DELETE that an earlier attempt, still running, has just done.
        failure = Failure(f"status {attempt.status}", final=True, counts=False)
    if failure is None:
        call.succeeded(attempt, call.clock())
        return None
    return Setback(call.failed(attempt, failure, call.clock()), result=result)


def blame(call: Call, work: Work[T], attempt: Attempt, error: Exception) -> Setback | None:
    """Account for an attempt that raised. `None` means that the error must pass through."""
    failure = work.blame(error, attempt)
    if failure is None:
        if work.is_answer(error):
            call.dependency.breaker.succeeded()
        return None
    now = call.clock()
    # Sync code is not interrupted. It is given its limit as a timeout, and reports back.
    if failure.timed_out and call.is_due(attempt, now):
        return Setback(call.cut(attempt, now))
    return Setback(call.failed(attempt, failure, now), error=error)


def give_up(call: Call, work: Work[T], last: Setback | None) -> T:
    """End a call that no attempt will follow: return its last response, or raise."""
    call.gave_up(call.clock())
    if last is not None and last.result is not None:
        return cast(T, last.result)
    if last is not None and last.error is not None:
        raise noted(work.explain(last.error, call))
    raise noted(work.own_error(call))
