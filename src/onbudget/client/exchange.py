"""What every HTTP adapter shares: keys, the deadline header, redirects and errors."""

import asyncio
import os
import ssl
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, MutableMapping
from contextvars import ContextVar
from dataclasses import replace
from math import inf
from typing import Any, Literal, TypeAlias, TypeVar
from urllib.parse import urlsplit

from onbudget.client.work import Work
from onbudget.core import wire
from onbudget.core.alarms import Clock
from onbudget.core.attempt import Attempt, Failure, Phase
from onbudget.core.attempt_record import fold_ids
from onbudget.core.call import Call, Repeat
from onbudget.core.dependency import Origins
from onbudget.core.derived_keys import new_key
from onbudget.core.errors import ConfigError, claim
from onbudget.core.policy import Policy
from onbudget.telemetry.metrics import method_label
from onbudget.telemetry.providers import tracer_provider

T = TypeVar("T")
LogPath: TypeAlias = str | os.PathLike[str] | None

Body: TypeAlias = Literal["bytes", "seekable", "once"]
"""How a request's body can be sent again: at any time; after the last reader; or never."""

flight: ContextVar[tuple[Call, Attempt] | None] = ContextVar("onbudget.flight", default=None)
"""The attempt being sent, for the pools and sockets that an HTTP library puts below us."""


def enter(phase: Phase) -> None:
    """Say how far the attempt in flight has got."""
    if in_flight := flight.get():
        in_flight[1].enter(phase)


def seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable() is True


class Caller:
    """What one client keeps from call to call."""

    def __init__(self, policy: Policy | None, attempt_log: LogPath) -> None:
        self.policy = checked(Policy() if policy is None else policy)
        self.origins = Origins()
        self.log = None
        if attempt_log is not None:
            from onbudget.client.attempt_log import AttemptLog

            self.log = AttemptLog(attempt_log)

    def close(self) -> None:
        if self.log is not None:
            self.log.close()

    async def aclose(self) -> None:
        if self.log is not None:
            await asyncio.to_thread(self.log.close)


def checked(policy: object) -> Policy:
    if not isinstance(policy, Policy):
        raise ConfigError(f"policy must be an onbudget.Policy, not {policy!r}.")
    return policy


class Journey:
    """One request of the user's. Each hop of a redirect is a call, and they share one total."""

    __slots__ = ("caller", "clock", "follows", "home", "policy", "started", "streamed")

    def __init__(
        self, caller: Caller, policy: Policy, clock: Clock, *, streamed: bool, follows: bool
    ) -> None:
        self.caller, self.policy, self.clock = caller, policy, clock
        self.streamed, self.follows = streamed, follows
        self.home: tuple[str, str] | None = None
        self.started: float | None = None

    def reads_body(self, status: int) -> bool:
        """Whether the attempt includes the body. One that the user streams is theirs."""
        return not self.streamed or (self.follows and status in (301, 302, 303, 307, 308))


class Exchange(Work[T]):
    """One hop of a journey. An adapter adds how its library sends, and what its errors mean."""

    __slots__ = (
        "_at_home",
        "_host",
        "_key",
        "_keyed",
        "_method",
        "_path",
        "_scheme",
        "_users_error",
        "call",
        "journey",
    )

    def __init__(
        self,
        journey: Journey,
        method: str,
        origin: tuple[str, str],
        path: str,
        has_key: bool,
        body: Body,
    ) -> None:
        """`origin` is the scheme, and the host with its port. `has_key` is of the user's own."""
        self.journey, self._method, self._path = journey, method, path
        self._scheme, self._host = origin
        self._users_error = sys.exception()
        policy, spent = journey.policy, 0.0
        journey.home = journey.home or origin
        if journey.started is None:
            journey.started = journey.clock()
        else:
            spent = journey.clock() - journey.started
        # Another origin has promised nothing about keys, and has no business with our headers.
        self._at_home = origin == journey.home
        self._keyed = has_key and self._at_home
        self._key: str | None = None
        repeat: Repeat = "always" if self._keyed or method in wire.REPEATABLE else "unsent"
        if policy.idempotency_keys and self._at_home and not has_key and method not in wire.SAFE:
            self._key, self._keyed = new_key(method, self.url()), True
            repeat = "keyed" if repeat == "unsent" else repeat
        if body == "once":
            repeat = "never"
        if body != "bytes" and policy.hedge:
            policy = replace(policy, hedge=False)  # Two attempts cannot read one file at once.
        dependency = journey.caller.origins.get(*origin, policy)
        self.call = Call(policy, dependency, journey.clock, repeat, policy.header_limit, spent)

    def stamp(self, headers: MutableMapping[str, str], attempt: Attempt) -> None:
        """Put our headers on an attempt's own copy of the request's."""
        if not self._at_home:
            headers.pop(wire.KEY_HEADER, None)
            headers.pop(wire.DEADLINE_HEADER, None)
            return
        if tracer_provider():
            from opentelemetry import propagate

            propagate.inject(headers)
        if self._key:
            headers[wire.KEY_HEADER] = self._key
        if self.call.ends < inf:
            headers[wire.DEADLINE_HEADER] = wire.write_deadline(self.call.ends - attempt.started)

    @abstractmethod
    def url(self) -> str:
        """The whole URL, with its query."""

    @abstractmethod
    def head(self, response: T) -> tuple[int, Callable[[str], str | None]]:
        """A response's status, and a way to look up its headers."""

    @abstractmethod
    def failure(self, error: Exception) -> Failure | None:
        """What one of the library's errors means. `None` if trying again cannot help."""

    def judge(self, result: T, attempt: Attempt) -> Failure | None:
        attempt.status, header = self.head(result)
        if attempt.status < 400:
            return None
        return wire.judge_response(attempt.status, header, keyed=self._keyed, wall_time=time.time())

    def blame(self, error: Exception, attempt: Attempt) -> Failure | None:
        return None if self.caused_by(error, ssl.SSLCertVerificationError) else self.failure(error)

    def subject(self, *, redacted: bool = False) -> str:
        return f"{self._method} {self._host}{fold_ids(self._path) if redacted else self._path}"

    def is_write(self) -> bool:
        return self._method not in wire.SAFE

    def labels(self) -> dict[str, str | int]:
        server = urlsplit(f"//{self._host}")
        return {
            "http.request.method": method_label(self._method),
            "server.address": server.hostname or "",
            "server.port": server.port or (443 if self._scheme == "https" else 80),
        }

    def explain(self, error: Exception, call: Call) -> Exception:
        last = call.attempts[-1].failure
        assert last is not None
        claim(error, 503 if not last.counts else 504 if last.timed_out else 502)
        return super().explain(error, call)

    def ended(self, call: Call) -> None:
        if (log := self.journey.caller.log) is not None:
            log.write(call, self._method, self._host, self._path)

    def caused_by(self, error: BaseException, kind: type[BaseException]) -> bool:
        """Whether `kind` lies behind the layers that an HTTP library wraps round an error."""
        cause: BaseException | None = error
        for _ in range(8):
            # The chain goes on into whatever error the user was handling, which is not ours.
            if cause is None or cause is self._users_error:
                return False
            if isinstance(cause, kind):
                return True
            cause = cause.__cause__ or cause.__context__
        return False
