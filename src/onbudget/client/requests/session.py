"""A requests session that puts the rules round each hop."""

import math
import queue
import time
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from onbudget.client import blocking
from onbudget.client.exchange import (
    REDIRECTS,
    Body,
    Caller,
    Exchange,
    Journey,
    LogPath,
    checked,
    enter,
    flight,
    seekable,
)
from onbudget.client.pool_settings import Pool
from onbudget.client.requests.auth import Signer
from onbudget.client.requests.pools import adopt, before_sending
from onbudget.errors import Error
from onbudget.http.semantics import KEY_HEADER, Header
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.call import Call
from onbudget.retries.dependency import Dependency
from onbudget.retries.hooks import Hooks, OnAttempt
from onbudget.retries.operation import ErrorClasses, SyncOperation
from onbudget.retries.policy import Policy
from onbudget.retries.runners import refuse_hedge, run_sync
from onbudget.telemetry.instrumentations import is_replaced, suppressing

_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)

# requests calls `send` again for each hop of a redirect, and tells it nothing of the first.
_journey: ContextVar[Journey | None] = ContextVar("onbudget.journey", default=None)


def _connect_and_read(timeout: Any) -> tuple[float | None, float | None] | None:
    """The two limits in any of the forms that `timeout=` takes. `None` if it is not valid, which
    is for the adapter to report."""
    if isinstance(timeout, urllib3.Timeout):
        (timeout := timeout.clone()).start_connect()  # Or it cannot say what its total leaves.
        connect, read = timeout.connect_timeout, timeout.read_timeout
        numbers = [each if isinstance(each, int | float) else None for each in (connect, read)]
        timeout = tuple(each and round(each, 3) for each in numbers)
    pair = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    valid = all(each is None or (isinstance(each, int | float) and each > 0) for each in pair)
    return pair if valid and len(pair) == 2 else None


# From its own module, so that a test which has replaced `requests.Session` cannot become our base.
class Session(requests.sessions.Session):
    """`requests.Session`, with the arguments and the rules of `onbudget.Client`."""

    def __init__(
        self,
        *,
        policy: Policy | None = None,
        pool: Pool | None = None,
        attempt_log: LogPath = None,
        on_attempt: OnAttempt | None = None,
        retry_if: Callable[[requests.Response], bool] | None = None,
    ) -> None:
        super().__init__()
        self._set_up(policy, pool or Pool(), attempt_log, Hooks(on_attempt, retry_if))
        for prefix in ("https://", "http://"):
            self.mount(prefix, HTTPAdapter(pool_maxsize=max(self._limits.max_idle_per_host, 1)))

    def _set_up(
        self, policy: Policy | None, limits: Pool, attempt_log: LogPath, hooks: Hooks
    ) -> None:
        self._caller, self._limits = Caller(policy, attempt_log, hooks), limits
        self._arguments = policy, limits, attempt_log, hooks
        hooks.refuse_async()
        self._rooms = _Rooms(limits.max_per_host)
        refuse_hedge(self._caller.policy)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_up(*self._arguments)

    def request(
        self, *args: Any, policy: Policy | None = None, **options: Any
    ) -> requests.Response:
        token = _journey.set(self._set_out(policy, options))
        try:
            return super().request(*args, **options)
        finally:
            _journey.reset(token)

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        return super().prepare_request(Signer.put_on(request, self.auth))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        journey = _journey.get()
        if journey is None or journey.caller is not self._caller:
            journey = self._set_out(None, options)
        journey.auth = journey.auth or Signer.of(request)
        token = _journey.set(journey)
        try:
            with suppressing(is_replaced(_Exchange.instrumentation)):
                return super().send(request, **options)
        finally:
            _journey.reset(token)

    def _set_out(self, policy: Policy | None, options: dict[str, Any]) -> Journey:
        policy = self._caller.policy if policy is None else checked(policy)
        refuse_hedge(policy)
        streamed = self.stream if options.get("stream") is None else options["stream"]
        follows = options.get("allow_redirects", True)
        journey = Journey(self._caller, policy, time.monotonic, streamed=streamed, follows=follows)
        if "timeout" in options and (limits := _connect_and_read(options["timeout"])):
            journey.outlast(max(limits[0] or 0, limits[1] or math.inf), limits[1])
        return journey

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter, journey = super().get_adapter(url), _journey.get()
        if isinstance(adapter, HTTPAdapter):
            adopt(adapter, self._limits)
        return adapter if journey is None else _Governed(adapter, journey, self._rooms)

    def close(self) -> None:
        super().close()
        self._caller.close()


class _Rooms:
    """Holds the attempts at one host to `max_per_host`. urllib3 has but one number for the
    connections that are open and those that are kept."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._free: WeakKeyDictionary[Dependency, queue.SimpleQueue[None]] = WeakKeyDictionary()

    def enter(self, host: Dependency) -> queue.SimpleQueue[None]:
        """Take a place. Returns the queue to which it goes back, a semaphore of little cost."""
        if (free := self._free.get(host)) is None:
            free = queue.SimpleQueue()
            for _ in range(min(self._size, 65536)):
                free.put(None)
            free = self._free.setdefault(host, free)
        enter("pool")
        blocking.patiently(lambda allowed: free.get(timeout=allowed), None, queue.Empty)
        enter("headers")
        return free


class _Governed(BaseAdapter):
    """Puts the rules round whichever adapter is mounted."""

    def __init__(self, adapter: BaseAdapter, journey: Journey, rooms: _Rooms) -> None:
        self._adapter, self._journey, self._rooms = adapter, journey, rooms
        self._used = False

    def close(self) -> None:
        self._adapter.close()

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        signer: Signer | None = self._journey.auth
        if signer is not None and self._used:  # Only auth sends through us a second time.
            signer.note_answer(request)
        self._used = True
        exchange = _Exchange(self._journey, request, self._adapter, self._rooms, options)
        response = run_sync(exchange.call, exchange)
        vars(response)["connection"] = self  # Digest auth sends its second request through it.
        return response


class _Exchange(Exchange[requests.Response], SyncOperation[requests.Response]):
    __slots__ = ("_adapter", "_options", "_request", "_rooms", "_start")
    errors = ErrorClasses.of(
        requests.ReadTimeout, requests.ConnectTimeout, requests.Timeout, requests.ConnectionError
    )
    instrumentation = (
        "opentelemetry.instrumentation.requests",
        "opentelemetry.instrumentation.urllib3",
    )

    def __init__(
        self,
        journey: Journey,
        request: Any,
        adapter: BaseAdapter,
        rooms: _Rooms,
        options: dict[str, Any],
    ) -> None:
        self._request, self._adapter, self._options = request, adapter, options
        self._rooms = rooms
        self._start = request.body.tell() if seekable(request.body) else None
        kind: Body = "once" if self._start is None else "seekable"
        if isinstance(request.body, bytes | str | None):
            kind = "bytes"
        url = urlsplit(request.url)
        origin = url.scheme, url.netloc.rpartition("@")[2]
        key = bool(request.headers.get(KEY_HEADER))
        super().__init__(journey, request.method, origin, url.path, key, kind)

    def send(self, attempt: AttemptState) -> requests.Response:
        request: Any = requests.PreparedRequest.__new__(type(self._request))
        vars(request).update(vars(self._request), headers=self._request.headers.copy())
        self.stamp(request.headers, attempt)
        self._rewind(request.body)
        token, room = flight.set((self.call, attempt)), None
        hook = before_sending.set(partial(self._follow_adapter, request, attempt))
        try:
            room = self._rooms.enter(self.call.dependency)
            options = self._options
            if not isinstance(self._adapter, HTTPAdapter):  # Its sockets are out of our reach.
                options = options | {"timeout": self._time_left(attempt)}
            response = self._adapter.send(request, **options)
            # requests reads the body of a redirect even when it does not follow it.
            if not self.journey.streamed or response.status_code in REDIRECTS:
                attempt.enter("body")
                try:
                    _ = response.content
                except BaseException:
                    response.close()
                    raise
            return response
        finally:
            before_sending.reset(hook)
            flight.reset(token)
            if room is not None:
                room.put(None)

    def _rewind(self, body: Any) -> None:
        if self._start is not None and seekable(body):
            body.seek(self._start)

    def _time_left(self, attempt: AttemptState) -> Any:
        timeout = self._options.get("timeout")
        if (limits := _connect_and_read(timeout)) is None:
            return timeout
        connect = self.call.opening_timeout(attempt, limits[0] or self.call.policy.connect_timeout)
        return blocking.allowance(connect), blocking.allowance(limits[1])

    def _follow_adapter(self, request: Any, attempt: AttemptState, timeout: Any) -> None:
        """An adapter may fill in a timeout of its own. That too comes before our defaults."""
        limits = _connect_and_read(timeout)
        if limits is None or limits[1] is None:
            return
        self.journey.outlast(max(limits[0] or 0, limits[1]), limits[1])
        self.call.library_timeout = limits[1]
        if self.journey.policy.call_limit > self.call.policy.call_limit:
            self.call.extend(self.journey.policy)
            self.stamp(request.headers, attempt)

    def needs_renewal(self) -> bool:
        return self.journey.auth is not None and self.journey.auth.signs(self._request)

    def renew(self) -> None:
        self._rewind(self._request.body)  # A signature may cover the body.
        self._request = self.journey.auth.sign_again(self._request)

    def discard(self, result: requests.Response) -> None:
        result.close()

    def url(self) -> str:
        return str(self._request.url)

    def head(self, response: requests.Response) -> tuple[int, Header]:
        return response.status_code, response.headers.get

    def failure(self, error: Exception) -> Failure | None:
        if not isinstance(error, (*_BROKEN, TimeoutError)):
            return None
        unsent = self.call.attempts[-1].phase == "connect"
        return Failure(
            type(error).__name__,
            sent=not (unsent or self.caused_by(error, urllib3.exceptions.ConnectTimeoutError)),
            timed_out=isinstance(error, requests.Timeout) or self.caused_by(error, TimeoutError),
        )

    def limit_error(self, call: Call) -> Error:
        error = super().limit_error(call)
        vars(error).update(request=self._request, response=None)
        return error
