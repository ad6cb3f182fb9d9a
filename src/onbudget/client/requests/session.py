"""A requests session that puts the rules round each hop."""

import queue
import time
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from onbudget.client import blocking
from onbudget.client.drivers import refuse_hedge, run_sync
from onbudget.client.exchange import (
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
from onbudget.client.requests.sockets import bound_by_deadlines, connect_and_read
from onbudget.client.work import OwnErrors, SyncWork
from onbudget.core.attempt import Attempt, Failure
from onbudget.core.call import Call
from onbudget.core.dependency import Dependency
from onbudget.core.errors import Error
from onbudget.core.policy import Policy, Pool, outlasting
from onbudget.core.wire import KEY_HEADER

_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)

# requests calls `send` again for each hop of a redirect, and tells it nothing of the first.
_journey: ContextVar[Journey | None] = ContextVar("onbudget.journey", default=None)


class Session(requests.Session):
    """`requests.Session`, with the arguments and the rules of `onbudget.Client`."""

    def __init__(
        self, *, policy: Policy | None = None, pool: Pool | None = None, attempt_log: LogPath = None
    ) -> None:
        super().__init__()
        self._set_up(policy, pool or Pool(), attempt_log)
        for prefix in ("https://", "http://"):
            self.mount(prefix, HTTPAdapter(pool_maxsize=max(self._limits.max_idle_per_host, 1)))

    def _set_up(self, policy: Policy | None, limits: Pool, attempt_log: LogPath) -> None:
        self._caller, self._limits = Caller(policy, attempt_log), limits
        self._arguments = policy, limits, attempt_log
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

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        journey = _journey.get()
        if journey is None or journey.caller is not self._caller:
            journey = self._set_out(None, options)
        token = _journey.set(journey)
        try:
            return super().send(request, **options)
        finally:
            _journey.reset(token)

    def _set_out(self, policy: Policy | None, options: dict[str, Any]) -> Journey:
        policy = self._caller.policy if policy is None else checked(policy)
        refuse_hedge(policy)
        if written := [limit for limit in connect_and_read(options.get("timeout")) if limit]:
            policy = outlasting(policy, max(written))
        streamed = self.stream if options.get("stream") is None else options["stream"]
        # requests reads the body of a redirect even when it does not follow it.
        return Journey(self._caller, policy, time.monotonic, streamed=streamed, follows=True)

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter, journey = super().get_adapter(url), _journey.get()
        if isinstance(adapter, HTTPAdapter):
            bound_by_deadlines(adapter, self._limits)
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

    def close(self) -> None:
        self._adapter.close()

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        exchange = _Exchange(self._journey, request, self._adapter, self._rooms, options)
        response = run_sync(exchange.call, exchange)
        vars(response)["connection"] = self  # Digest auth sends its second request through it.
        return response


class _Exchange(Exchange[requests.Response], SyncWork[requests.Response]):
    __slots__ = ("_adapter", "_options", "_request", "_rooms", "_start", "_timeout")
    errors = OwnErrors.of(
        requests.ReadTimeout, requests.ConnectTimeout, requests.Timeout, requests.ConnectionError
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
        self._timeout = connect_and_read(options.get("timeout"))
        self._start = request.body.tell() if seekable(request.body) else None
        kind: Body = "once" if self._start is None else "seekable"
        if isinstance(request.body, bytes | str | None):
            kind = "bytes"
        url = urlsplit(request.url)
        origin = url.scheme, url.netloc.rpartition("@")[2]
        key = bool(request.headers.get(KEY_HEADER))
        super().__init__(journey, request.method, origin, url.path, key, kind)

    def send(self, attempt: Attempt) -> requests.Response:
        request: Any = requests.PreparedRequest.__new__(type(self._request))
        vars(request).update(vars(self._request), headers=self._request.headers.copy())
        self.stamp(request.headers, attempt)
        if self._start is not None:
            request.body.seek(self._start)
        connect, read = self._timeout
        timeout = min(connect or self.call.policy.connect_timeout, 1e6), read
        token, room = flight.set((self.call, attempt)), None
        try:
            room = self._rooms.enter(self.call.dependency)
            if not isinstance(self._adapter, HTTPAdapter):  # Its sockets are out of our reach.
                timeout = blocking.allowance(timeout[0]) or 0, blocking.allowance(read)
            self._options["timeout"] = timeout
            response = self._adapter.send(request, **self._options)
            if self.journey.reads_body(response.status_code):
                attempt.enter("body")
                try:
                    _ = response.content
                except BaseException:
                    response.close()
                    raise
            return response
        finally:
            flight.reset(token)
            if room is not None:
                room.put(None)

    def discard(self, result: requests.Response) -> None:
        result.close()

    def url(self) -> str:
        return str(self._request.url)

    def head(self, response: requests.Response) -> tuple[int, Callable[[str], str | None]]:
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

    def own_error(self, call: Call) -> Error:
        error = super().own_error(call)
        vars(error).update(request=self._request, response=None)
        return error
