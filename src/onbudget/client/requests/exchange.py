"""One attempt through requests, and what its errors mean."""

import math
import queue
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakKeyDictionary

import requests
import urllib3
from requests.adapters import BaseAdapter, HTTPAdapter

from onbudget.client import blocking
from onbudget.client.current import current_attempt, waiting_for_pool
from onbudget.client.exchange import REDIRECTS, Body, Exchange, RedirectChain, seekable
from onbudget.client.requests.pools import before_sending
from onbudget.client.requests.streams import watch_body
from onbudget.client.streams import StreamWatch
from onbudget.errors import Error
from onbudget.http.semantics import KEY_HEADER
from onbudget.retries.attempt import AttemptState, Failure
from onbudget.retries.call import Call
from onbudget.retries.dependency import Dependency
from onbudget.retries.operation import ErrorClasses, SyncOperation
from onbudget.retries.runners import run_sync

_BROKEN = (requests.ConnectionError, requests.Timeout, requests.exceptions.ChunkedEncodingError)


def connect_and_read(timeout: Any) -> tuple[float | None, float | None] | None:
    """The two limits in any of the forms that `timeout=` takes. `None` if it is not valid: the
    adapter will report that."""
    if isinstance(timeout, urllib3.Timeout):
        (timeout := timeout.clone()).start_connect()  # `read_timeout` needs this.
        connect, read = timeout.connect_timeout, timeout.read_timeout
        numbers = [each if isinstance(each, int | float) else None for each in (connect, read)]
        timeout = tuple(each and round(each, 3) for each in numbers)
    pair = timeout if isinstance(timeout, tuple) else (timeout, timeout)
    valid = all(each is None or (isinstance(each, int | float) and each > 0) for each in pair)
    return pair if valid and len(pair) == 2 else None


class HostSemaphore:
    """Limits the attempts at one host to `max_per_host`. urllib3 cannot: it has only one limit,
    for both the open and the idle connections."""

    def __init__(self, size: int) -> None:
        self._size = min(size, 65536)
        # A queue of permits is much quicker than `threading.Semaphore`, which is written in Python.
        self._permits: WeakKeyDictionary[Dependency, queue.SimpleQueue[None]] = WeakKeyDictionary()

    def acquire(self, host: Dependency) -> Callable[[None], None]:
        """Wait for a permit. Returns the function that releases it."""
        if (permits := self._permits.get(host)) is None:
            permits = queue.SimpleQueue()
            for _ in range(self._size):
                permits.put(None)
            permits = self._permits.setdefault(host, permits)
        try:
            permits.get_nowait()
        except queue.Empty:
            with waiting_for_pool():
                blocking.take(permits)
        return permits.put


class RetryingAdapter(BaseAdapter):
    """Sends a request through the mounted adapter, under the policy."""

    def __init__(self, mounted: Any, chain: RedirectChain, semaphore: HostSemaphore) -> None:
        self.mounted: BaseAdapter = mounted
        self.chain, self.semaphore, self._used = chain, semaphore, False

    def close(self) -> None:
        self.mounted.close()

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        if self._used and self.chain.auth:  # Only auth sends a second request through this object.
            self.chain.auth.note_answer(request)
        self._used = True
        exchange = RequestsExchange(self, request, options)
        response = run_sync(exchange.call, exchange)
        vars(response)["connection"] = self  # Digest auth sends its second request through it.
        return response


class RequestsExchange(Exchange[requests.Response], SyncOperation[requests.Response]):
    errors = ErrorClasses.of(
        requests.ReadTimeout, requests.ConnectTimeout, requests.Timeout, requests.ConnectionError
    )
    instrumentation = (
        "opentelemetry.instrumentation.requests",
        "opentelemetry.instrumentation.urllib3",
    )

    def __init__(self, sender: RetryingAdapter, request: Any, options: dict[str, Any]) -> None:
        self.request, self._options = request, options
        self._adapter, self._semaphore = sender.mounted, sender.semaphore
        self._start = request.body.tell() if seekable(request.body) else None
        kind: Body = "once" if self._start is None else "seekable"
        if isinstance(request.body, bytes | str | None):
            kind = "bytes"
        url = urlsplit(request.url)
        origin = url.scheme, url.netloc.rpartition("@")[2]
        key = bool(request.headers.get(KEY_HEADER))
        super().__init__(sender.chain, time.monotonic, origin, url.path, key, kind)

    def send(self, attempt: AttemptState) -> requests.Response:
        request: Any = requests.PreparedRequest.__new__(type(self.request))
        vars(request).update(vars(self.request), headers=self.request.headers.copy())
        self.add_headers(request.headers, attempt)
        self._rewind(request.body)
        token, release = current_attempt.set((self.call, attempt)), None
        hook = before_sending.set(partial(self._follow_adapter, request, attempt))
        try:
            release = self._semaphore.acquire(self.call.dependency)
            options = self._options
            if not isinstance(self._adapter, HTTPAdapter):  # We cannot reach its sockets.
                options = options | {"timeout": self._time_left(attempt)}
            response = self._adapter.send(request, **options)
            # requests reads the body of a redirect even when it does not follow it.
            if not self.chain.streamed or response.status_code in REDIRECTS:
                attempt.enter("body")
                try:
                    _ = response.content
                except BaseException:
                    response.close()
                    raise
            elif self.call.policy.watches_streams and response.status_code != 101:
                self._watch(response, attempt)
            return response
        finally:
            before_sending.reset(hook)
            current_attempt.reset(token)
            if release is not None:
                release(None)

    def _watch(self, response: requests.Response, attempt: AttemptState) -> None:
        timed_out = urllib3.exceptions.ReadTimeoutError
        watch = StreamWatch(self, response.status_code, response.headers, timed_out)
        try:
            watch_body(response, watch, attempt)
        except BaseException:
            response.close()
            raise

    def _rewind(self, body: Any) -> None:
        if self._start is not None and seekable(body):
            body.seek(self._start)

    def _time_left(self, attempt: AttemptState) -> Any:
        timeout = self._options.get("timeout")
        if (limits := connect_and_read(timeout)) is None:
            return timeout
        connect = self.call.opening_timeout(attempt, limits[0] or self.call.policy.connect_timeout)
        read, stall = blocking.capped_timeout(limits[1]), self.call.policy.stall_timeout
        if read and stall and self.chain.streamed:  # The adapter will use it for the body too.
            read = min(max(read, stall), limits[1] or math.inf)
        return blocking.capped_timeout(connect), None if read == math.inf else read

    def _follow_adapter(self, request: Any, attempt: AttemptState, timeout: Any) -> None:
        """An adapter may fill in a timeout of its own. That also overrides our defaults."""
        limits = connect_and_read(timeout)
        if limits is None or limits[1] is None:
            return
        self.chain.fit_timeouts(max(limits[0] or 0, limits[1]), limits[1])
        self.call.library_timeout = limits[1]
        if self.chain.policy.call_limit > self.call.policy.call_limit:
            self.call.extend(self.chain.policy)
            self.add_headers(request.headers, attempt)

    def needs_renewal(self) -> bool:
        return self.chain.auth is not None and self.chain.auth.signs(self.request)

    def renew(self) -> None:
        self._rewind(self.request.body)  # A signature may cover the body.
        self.request = self.chain.auth.sign_again(self.request)

    def discard(self, result: requests.Response) -> None:
        result.close()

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
        vars(error).update(request=self.request, response=None)
        return error
