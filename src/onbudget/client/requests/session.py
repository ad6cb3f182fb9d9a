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
from onbudget.client.current import current_attempt, enter
from onbudget.client.exchange import Body, Exchange, seekable
from onbudget.client.pool_settings import Pool
from onbudget.client.redirects import REDIRECTS, RedirectChain
from onbudget.client.requests.auth import Signer
from onbudget.client.requests.pools import adopt, before_sending
from onbudget.client.state import ClientState, LogPath, check_policy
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
_chain: ContextVar[RedirectChain | None] = ContextVar("onbudget.chain", default=None)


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
        self._onbudget, self._limits = ClientState(policy, attempt_log, hooks), limits
        self._arguments = policy, limits, attempt_log, hooks
        hooks.refuse_async()
        self._semaphore = HostSemaphore(limits.max_per_host)
        refuse_hedge(self._onbudget.policy)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_arguments": self._arguments}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._set_up(*self._arguments)

    def request(
        self, *args: Any, policy: Policy | None = None, **options: Any
    ) -> requests.Response:
        token = _chain.set(self._start_chain(policy, options))
        try:
            return super().request(*args, **options)
        finally:
            _chain.reset(token)

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        return super().prepare_request(Signer.put_on(request, self.auth))

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        chain = _chain.get()
        if chain is None or chain.client_state is not self._onbudget:
            chain = self._start_chain(None, options)
        chain.auth = chain.auth or Signer.of(request)
        token = _chain.set(chain)
        try:
            with suppressing(is_replaced(_Exchange.instrumentation)):
                return super().send(request, **options)
        finally:
            _chain.reset(token)

    def _start_chain(self, policy: Policy | None, options: dict[str, Any]) -> RedirectChain:
        policy = self._onbudget.policy if policy is None else check_policy(policy)
        refuse_hedge(policy)
        streamed = self.stream if options.get("stream") is None else options["stream"]
        follows_redirects = options.get("allow_redirects", True)
        chain = RedirectChain(
            self._onbudget,
            policy,
            time.monotonic,
            streamed=streamed,
            follows_redirects=follows_redirects,
        )
        if "timeout" in options and (limits := _connect_and_read(options["timeout"])):
            chain.fit_timeouts(max(limits[0] or 0, limits[1] or math.inf), limits[1])
        return chain

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter, chain = super().get_adapter(url), _chain.get()
        if isinstance(adapter, HTTPAdapter):
            adopt(adapter, self._limits)
        return adapter if chain is None else _RetryingAdapter(adapter, chain, self._semaphore)

    def close(self) -> None:
        super().close()
        self._onbudget.close()


class HostSemaphore:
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
        blocking.wait_with_deadline(lambda allowed: free.get(timeout=allowed), None, queue.Empty)
        enter("headers")
        return free


class _RetryingAdapter(BaseAdapter):
    """Puts the rules round whichever adapter is mounted."""

    def __init__(
        self, adapter: BaseAdapter, chain: RedirectChain, semaphore: HostSemaphore
    ) -> None:
        self._adapter, self._chain, self._semaphore = adapter, chain, semaphore
        self._used = False

    def close(self) -> None:
        self._adapter.close()

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:  # type: ignore[override]
        signer: Signer | None = self._chain.auth
        if signer is not None and self._used:  # Only auth sends through us a second time.
            signer.note_answer(request)
        self._used = True
        exchange = _Exchange(self._chain, request, self._adapter, self._semaphore, options)
        response = run_sync(exchange.call, exchange)
        vars(response)["connection"] = self  # Digest auth sends its second request through it.
        return response


class _Exchange(Exchange[requests.Response], SyncOperation[requests.Response]):
    errors = ErrorClasses.of(
        requests.ReadTimeout, requests.ConnectTimeout, requests.Timeout, requests.ConnectionError
    )
    instrumentation = (
        "opentelemetry.instrumentation.requests",
        "opentelemetry.instrumentation.urllib3",
    )

    def __init__(
        self,
        chain: RedirectChain,
        request: Any,
        adapter: BaseAdapter,
        semaphore: HostSemaphore,
        options: dict[str, Any],
    ) -> None:
        self._request, self._adapter, self._options = request, adapter, options
        self._semaphore = semaphore
        self._start = request.body.tell() if seekable(request.body) else None
        kind: Body = "once" if self._start is None else "seekable"
        if isinstance(request.body, bytes | str | None):
            kind = "bytes"
        url = urlsplit(request.url)
        origin = url.scheme, url.netloc.rpartition("@")[2]
        key = bool(request.headers.get(KEY_HEADER))
        super().__init__(chain, request.method, origin, url.path, key, kind)

    def send(self, attempt: AttemptState) -> requests.Response:
        request: Any = requests.PreparedRequest.__new__(type(self._request))
        vars(request).update(vars(self._request), headers=self._request.headers.copy())
        self.add_headers(request.headers, attempt)
        self._rewind(request.body)
        token, room = current_attempt.set((self.call, attempt)), None
        hook = before_sending.set(partial(self._follow_adapter, request, attempt))
        try:
            room = self._semaphore.enter(self.call.dependency)
            options = self._options
            if not isinstance(self._adapter, HTTPAdapter):  # Its sockets are out of our reach.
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
            return response
        finally:
            before_sending.reset(hook)
            current_attempt.reset(token)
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
        return blocking.capped_timeout(connect), blocking.capped_timeout(limits[1])

    def _follow_adapter(self, request: Any, attempt: AttemptState, timeout: Any) -> None:
        """An adapter may fill in a timeout of its own. That too comes before our defaults."""
        limits = _connect_and_read(timeout)
        if limits is None or limits[1] is None:
            return
        self.chain.fit_timeouts(max(limits[0] or 0, limits[1]), limits[1])
        self.call.library_timeout = limits[1]
        if self.chain.policy.call_limit > self.call.policy.call_limit:
            self.call.extend(self.chain.policy)
            self.add_headers(request.headers, attempt)

    def needs_renewal(self) -> bool:
        return self.chain.auth is not None and self.chain.auth.signs(self._request)

    def renew(self) -> None:
        self._rewind(self._request.body)  # A signature may cover the body.
        self._request = self.chain.auth.sign_again(self._request)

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
