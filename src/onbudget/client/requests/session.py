"""A requests session whose requests follow a policy."""

from __future__ import annotations

import copy
import math
import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import requests
from requests.adapters import BaseAdapter, HTTPAdapter

from onbudget.client.exchange import RedirectChain
from onbudget.client.pool_settings import Pool
from onbudget.client.requests.auth import Signer
from onbudget.client.requests.exchange import (
    HostSemaphore,
    RequestsExchange,
    RetryingAdapter,
    connect_and_read,
)
from onbudget.client.requests.pools import adopt
from onbudget.client.state import ClientState, LogPath, check_policy
from onbudget.retries.hooks import Hooks, OnAttempt
from onbudget.retries.policy import Policy
from onbudget.retries.runners import refuse_hedge
from onbudget.telemetry.instrumentations import is_replaced, suppressing

if TYPE_CHECKING:
    from requests import Response, _types

    class _Policy(TypedDict, total=False):
        policy: Policy | None

    class _Any(_types.RequestKwargs, _Policy): ...

    class _Get(_types.GetKwargs, _Policy): ...

    class _Post(_types.PostKwargs, _Policy): ...

    class _Put(_types.DataKwargs, _Policy): ...


# requests calls `send` again for each redirect, and passes on nothing about the first request.
_chain: ContextVar[RedirectChain | None] = ContextVar("onbudget.chain", default=None)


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
        self,
        method: str,
        url: _types.UriType,
        *args: Any,
        policy: Policy | None = None,
        **options: Unpack[_types.RequestKwargs],
    ) -> requests.Response:
        token = _chain.set(self._start_chain(policy, options))
        try:
            return super().request(method, url, *args, **options)
        finally:
            _chain.reset(token)

    if TYPE_CHECKING:  # requests passes `policy=` on to `request`, but its types do not allow it.

        def head(self, url: _types.UriType, **options: Unpack[_Any]) -> Response: ...
        def get(
            self, url: _types.UriType, params: _types.ParamsType = None, **options: Unpack[_Get]
        ) -> Response: ...
        def post(
            self,
            url: _types.UriType,
            data: _types.DataType = None,
            json: _types.JsonType = None,
            **options: Unpack[_Post],
        ) -> Response: ...
        def put(
            self, url: _types.UriType, data: _types.DataType = None, **options: Unpack[_Put]
        ) -> Response: ...

        options = delete = head
        patch = put

    def merge_environment_settings(self, url: str, *args: Any, **options: Any) -> dict[str, Any]:
        # requests decodes the whole environment twice to find proxies, in about a sixth of the
        # time of a small request. It skips that for a URL with no host. macOS and Windows also
        # have proxy settings outside the environment.
        only_environment = self.trust_env and sys.platform == "linux"
        if only_environment and "_proxy" not in " ".join(os.environ).lower():
            url = ""
        return super().merge_environment_settings(url, *args, **options)

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        auth: Any = self.auth if request.auth is None else request.auth
        if callable(auth) and auth.__class__ is not requests.auth.HTTPBasicAuth:
            request = copy.copy(request)
            request.auth = Signer(auth)
        return super().prepare_request(request)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        chain = _chain.get()
        if chain is None or chain.client is not self._onbudget:
            chain = self._start_chain(None, options)
        chain.auth = chain.auth or Signer.of(request)
        token = _chain.set(chain)
        try:
            with suppressing(is_replaced(RequestsExchange.instrumentation)):
                return super().send(request, **options)
        finally:
            _chain.reset(token)

    def _start_chain(self, policy: Policy | None, options: Mapping[str, Any]) -> RedirectChain:
        policy = self._onbudget.policy if policy is None else check_policy(policy)
        refuse_hedge(policy)
        streamed = self.stream if options.get("stream") is None else options["stream"]
        follows_redirects = options.get("allow_redirects", True)
        chain = RedirectChain(self._onbudget, policy, streamed, follows_redirects)
        if "timeout" in options and (limits := connect_and_read(options["timeout"])):
            chain.fit_timeouts(max(limits[0] or 0, limits[1] or math.inf), limits[1])
        return chain

    def get_adapter(self, url: str) -> BaseAdapter:
        adapter, chain = super().get_adapter(url), _chain.get()
        if isinstance(adapter, HTTPAdapter):
            adopt(adapter, self._limits)
        return adapter if chain is None else RetryingAdapter(adapter, chain, self._semaphore)

    def close(self) -> None:
        super().close()
        self._onbudget.close()
