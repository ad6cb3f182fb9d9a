"""What every HTTP adapter shares: keys, the deadline header, redirects and errors."""

import asyncio
import os
import ssl
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import replace
from math import inf
from typing import Any, Literal, TypeAlias, TypeVar
from urllib.parse import urlsplit

from onbudget.deadlines.headers import DEADLINE_HEADER, write_deadline
from onbudget.deadlines.timers import Clock
from onbudget.errors import ConfigError, mark_status
from onbudget.http.paths import fold_ids
from onbudget.http.semantics import KEY_HEADER, REPEATABLE, SAFE, Header
from onbudget.retries.attempt import AttemptState, Failure, Phase
from onbudget.retries.call import Call, Repeat
from onbudget.retries.dependency import Origins
from onbudget.retries.hooks import Hooks
from onbudget.retries.keys import new_key
from onbudget.retries.operation import Operation
from onbudget.retries.policy import Policy, outlasting
from onbudget.retries.responses import classify_response
from onbudget.telemetry.instrumentations import is_replaced
from onbudget.telemetry.metrics import method_label
from onbudget.telemetry.propagation import inject
from onbudget.telemetry.providers import tracer_provider

T = TypeVar("T")
LogPath: TypeAlias = str | os.PathLike[str] | None

Body: TypeAlias = Literal["bytes", "seekable", "once"]
"""How a request's body can be sent again: at any time; after the last reader; or never."""

REDIRECTS = (301, 302, 303, 307, 308)

flight: ContextVar[tuple[Call, AttemptState] | None] = ContextVar("onbudget.flight", default=None)
"""The attempt being sent, for the pools and sockets that an HTTP library puts below us."""


def enter(phase: Phase) -> None:
    """Say how far the attempt in flight has got."""
    if in_flight := flight.get():
        in_flight[1].enter(phase)


def connected_to(address: str | None) -> None:
    """Say which IP address the attempt in flight is talking to."""
    if in_flight := flight.get():
        in_flight[1].address = address


def reusable_since() -> float:
    """The attempt in flight takes only a connection that has answered since this instant."""
    in_flight = flight.get()
    return -inf if in_flight is None else in_flight[0].reusable_since(in_flight[1])


def sets_aside(status: int) -> bool:
    """Whether to stop using the connection on which the attempt in flight has just got `status`."""
    if status < 500 or (in_flight := flight.get()) is None:
        return False
    return in_flight[0].dependency.replicas.try_set_aside(in_flight[0].clock())


def opening_timeout(step: Literal["connect", "tls"]) -> float | None:
    """The policy's limit on a step of opening a connection, for the attempt in flight."""
    if (in_flight := flight.get()) is None:
        return None
    call, attempt = in_flight
    written = call.policy.connect_timeout if step == "connect" else call.policy.tls_timeout
    return call.opening_timeout(attempt, written)


def best_first(found: Iterable[T], address: Callable[[T], str] = str) -> list[T]:
    """A name's addresses, in the order in which the attempt in flight should dial them."""
    if (in_flight := flight.get()) is None:
        return list(found)
    return in_flight[0].dependency.replicas.best_first(found, in_flight[0].clock(), address)


def unreachable(address: str) -> None:
    if in_flight := flight.get():
        in_flight[0].dependency.replicas.unreachable(address, in_flight[0].clock())


def replace_signature(
    headers: MutableMapping[str, Any], old: Mapping[str, Any], new: Mapping[str, Any]
) -> bool:
    """Change the `headers` that were sent as auth has changed its own, from `old` to `new`.

    It refuses if auth has made another key, which would be another write, or if the user has
    replaced a header of auth's, which may be to call as somebody else.
    """
    changed = [name for name in (*old, *new) if old.get(name) != new.get(name)]
    key = KEY_HEADER.lower()
    if any(name.lower() == key or headers.get(name) != old.get(name) for name in changed):
        return False
    for name in changed:
        if name in new:
            headers[name] = new[name]
        else:
            headers.pop(name, None)
    return True


def seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable() is True


class Caller:
    """What one client keeps from call to call."""

    def __init__(self, policy: Policy | None, attempt_log: LogPath, hooks: Hooks) -> None:
        self.hooks = hooks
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

    __slots__ = (
        "auth",
        "caller",
        "clock",
        "follows",
        "home",
        "keys",
        "library_timeout",
        "policy",
        "started",
        "streamed",
    )

    def __init__(
        self, caller: Caller, policy: Policy, clock: Clock, *, streamed: bool, follows: bool
    ) -> None:
        self.caller, self.policy, self.clock = caller, policy, clock
        self.streamed, self.follows = streamed, follows
        self.home: tuple[str, str] | None = None
        self.started: float | None = None
        self.auth: Any = None
        """What the adapter needs to run the user's auth again."""
        self.library_timeout = inf
        self.keys: dict[tuple[str, str], str] = {}
        """Our key for each method and path. A write that auth sends again must keep its key."""

    def outlast(self, longest: float, answer: float | None) -> None:
        """Make way for timeouts that the user gave the HTTP library: the longest of them, and the
        one on waiting for an answer."""
        self.policy = outlasting(self.policy, longest)
        self.library_timeout = answer or inf

    def is_home(self, origin: tuple[str, str]) -> bool:
        """Whether `origin` is the one that the user called, or the same host over https."""
        home = self.home = self.home or origin
        if origin == home:
            return True
        (scheme, host, port), (home_scheme, home_host, home_port) = map(_split, (origin, home))
        upgraded = (home_scheme, scheme) == ("http", "https")
        return host == home_host and (upgraded or (scheme, port) == (home_scheme, home_port))

    def reads_body(self, status: int) -> bool:
        """Whether the attempt includes the body. One that the user streams is theirs."""
        return not self.streamed or (self.follows and status in REDIRECTS)


def _split(origin: tuple[str, str]) -> tuple[str, str, int]:
    scheme, server = origin[0], urlsplit(f"//{origin[1]}")
    return scheme, server.hostname or "", server.port or (443 if scheme == "https" else 80)


class Exchange(Operation[T]):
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
        self._users_error, self.hooks = sys.exception(), journey.caller.hooks
        if (log := journey.caller.log) is not None:
            self.listeners = (log.listener(),)
        policy, spent = journey.policy, 0.0
        if journey.started is None:
            journey.started = journey.clock()
        else:
            spent = journey.clock() - journey.started
        # Another origin has promised nothing about keys, and has no business with our headers.
        self._at_home = journey.is_home(origin)
        self._keyed = has_key and self._at_home
        self._key: str | None = None
        repeat: Repeat = "always" if self._keyed or method in REPEATABLE else "unsent"
        if policy.idempotency_keys and self._at_home and not has_key and method not in SAFE:
            self._key = journey.keys.get((method, path)) or new_key(method, self.url())
            journey.keys[method, path], self._keyed = self._key, True
            repeat = "keyed" if repeat == "unsent" else repeat
        if body == "once":
            repeat = "never"
        if body != "bytes" and policy.hedge:
            policy = replace(policy, hedge=False)  # Two attempts cannot read one file at once.
        dependency = journey.caller.origins.get(*origin, policy)
        self.call = Call(
            policy,
            dependency,
            journey.clock,
            repeat,
            policy.header_limit,
            spent,
            (method, path),
            journey.library_timeout,
        )

    def keep_key(self, key: str) -> None:
        """Code of the user's has put `key` on the first attempt. Later attempts get that one."""
        if self._at_home:
            self._key, self._keyed = key, True
            if self.call.repeat == "unsent":
                self.call.repeat = "keyed"

    def stamp(self, headers: MutableMapping[str, str], attempt: AttemptState) -> None:
        """Put our headers on an attempt's own copy of the request's."""
        if not self._at_home:
            headers.pop(KEY_HEADER, None)
            headers.pop(DEADLINE_HEADER, None)
            return
        if tracer_provider() or is_replaced(self.instrumentation):
            inject(headers)
        if self._key:
            headers[KEY_HEADER] = self._key
        if self.call.ends < inf:
            headers[DEADLINE_HEADER] = write_deadline(self.call.ends - attempt.started)

    @abstractmethod
    def url(self) -> str:
        """The whole URL, with its query."""

    @abstractmethod
    def head(self, response: T) -> tuple[int, Header]:
        """A response's status, and a way to look up its headers."""

    @abstractmethod
    def failure(self, error: Exception) -> Failure | None:
        """What one of the library's errors means. `None` if trying again cannot help."""

    def classify_result(self, result: T, attempt: AttemptState) -> Failure | None:
        attempt.status, header = self.head(result)
        if attempt.status < 400 and not attempt.rejected:
            return None
        return classify_response(
            attempt.status,
            header,
            keyed=self._keyed,
            sent_before=self.call.may_have_sent(besides=attempt),
            wall_time=time.time(),
            rejected=attempt.rejected,
        )

    def is_for_the_caller(self, result: T, attempt: AttemptState) -> bool:
        answer = self.classify_result(result, attempt) is None
        return answer and not (self.journey.follows and attempt.status in REDIRECTS)

    def classify_error(self, error: Exception, attempt: AttemptState) -> Failure | None:
        return None if self.caused_by(error, ssl.SSLCertVerificationError) else self.failure(error)

    def subject(self, *, redacted: bool = False) -> str:
        return f"{self._method} {self._host}{fold_ids(self._path) if redacted else self._path}"

    def is_write(self) -> bool:
        return self._method not in SAFE

    def labels(self) -> dict[str, str | int]:
        _, host, port = _split((self._scheme, self._host))
        return {
            "http.request.method": method_label(self._method),
            "server.address": host,
            "server.port": port,
        }

    def scheme(self) -> str:
        return self._scheme

    def annotate(self, error: Exception, call: Call) -> Exception:
        last = call.attempts[-1].failure
        assert last is not None
        if call.attempts[-1].status is None:  # An error about a status speaks for itself.
            mark_status(error, 503 if not last.unhealthy else 504 if last.timed_out else 502)
        return super().annotate(error, call)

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
