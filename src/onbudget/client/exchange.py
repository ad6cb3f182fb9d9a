"""What every HTTP adapter shares: keys, the deadline header, redirects and errors."""

import ssl
import sys
import time
from abc import abstractmethod
from collections.abc import MutableMapping
from dataclasses import replace
from math import inf
from typing import Any, Literal, TypeAlias, TypeVar

from onbudget.client.redirects import REDIRECTS, RedirectChain, split_origin
from onbudget.deadlines.headers import DEADLINE_HEADER, write_deadline
from onbudget.errors import mark_status
from onbudget.http.paths import fold_ids
from onbudget.http.semantics import KEY_HEADER, REPEATABLE, SAFE, Header
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.call import Call, Repeat
from onbudget.retries.keys import new_key
from onbudget.retries.operation import Operation
from onbudget.retries.responses import classify_response
from onbudget.telemetry.instrumentations import is_replaced
from onbudget.telemetry.metrics import method_label
from onbudget.telemetry.propagation import inject
from onbudget.telemetry.providers import tracer_provider

T = TypeVar("T")
Body: TypeAlias = Literal["bytes", "seekable", "once"]
"""How a request's body can be sent again: at any time; after the last reader; or never."""


def seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and file.seekable() is True


class Exchange(Operation[T]):
    """One hop of a journey. An adapter adds how its library sends, and what its errors mean."""

    def __init__(
        self,
        chain: RedirectChain,
        method: str,
        origin: tuple[str, str],
        path: str,
        has_key: bool,
        body: Body,
    ) -> None:
        """`origin` is the scheme, and the host with its port. `has_key` is of the user's own."""
        self.chain, self._method, self._path = chain, method, path
        self._scheme, self._host = origin
        self._users_error, self.hooks = sys.exception(), chain.client_state.hooks
        if (log := chain.client_state.log) is not None:
            self.listeners = (log.listener(),)
        policy, spent = chain.policy, 0.0
        if chain.started is None:
            chain.started = chain.clock()
        else:
            spent = chain.clock() - chain.started
        # Another origin has promised nothing about keys, and has no business with our headers.
        self._at_first_origin = chain.is_first_origin(origin)
        self._keyed = has_key and self._at_first_origin
        self._key: str | None = None
        repeat: Repeat = "always" if self._keyed or method in REPEATABLE else "unsent"
        if policy.idempotency_keys and self._at_first_origin and not has_key and method not in SAFE:
            self._key = chain.keys.get((method, path)) or new_key(method, self.url())
            chain.keys[method, path], self._keyed = self._key, True
            repeat = "keyed" if repeat == "unsent" else repeat
        if body == "once":
            repeat = "never"
        if body != "bytes" and policy.hedge:
            policy = replace(policy, hedge=False)  # Two attempts cannot read one file at once.
        dependency = chain.client_state.origins.get(*origin, policy)
        self.call = Call(
            policy,
            dependency,
            chain.clock,
            repeat,
            policy.header_limit,
            spent,
            (method, path),
            chain.library_timeout,
        )

    def adopt_key(self, key: str) -> None:
        """Code of the user's has put `key` on the first attempt. Later attempts get that one."""
        if self._at_first_origin:
            self._key, self._keyed = key, True
            if self.call.repeat == "unsent":
                self.call.repeat = "keyed"

    def add_headers(self, headers: MutableMapping[str, str], attempt: AttemptState) -> None:
        """Put our headers on an attempt's own copy of the request's."""
        if not self._at_first_origin:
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
        return answer and not (self.chain.follows_redirects and attempt.status in REDIRECTS)

    def classify_error(self, error: Exception, attempt: AttemptState) -> Failure | None:
        return None if self.caused_by(error, ssl.SSLCertVerificationError) else self.failure(error)

    def subject(self, *, redacted: bool = False) -> str:
        return f"{self._method} {self._host}{fold_ids(self._path) if redacted else self._path}"

    def is_write(self) -> bool:
        return self._method not in SAFE

    def labels(self) -> dict[str, str | int]:
        _, host, port = split_origin((self._scheme, self._host))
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
