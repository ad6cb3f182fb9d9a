"""An aiohttp session that puts the rules around each hop."""

import math
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import aiohttp

from onbudget.client.aiohttp.connector import Connector, adopt
from onbudget.client.aiohttp.exchange import AiohttpExchange
from onbudget.client.pool_settings import Pool
from onbudget.client.redirects import RedirectChain
from onbudget.client.state import ClientState, LogPath, check_policy
from onbudget.deadlines.timers import clock, loop_timers
from onbudget.retries.hooks import Hooks, OnAttempt
from onbudget.retries.policy import Policy
from onbudget.retries.runners import run_async
from onbudget.telemetry.instrumentations import is_replaced, not_suppressing, suppressing

_NO_TIMEOUT = aiohttp.ClientTimeout()
"""The session's timeout if the user gives none. It sets no limit, and leaves that to the policy."""

with warnings.catch_warnings():
    # aiohttp discourages subclasses, but a middleware cannot see that hops belong together.
    warnings.simplefilter("ignore", DeprecationWarning)

    # From its own module, so that a test's mock of `aiohttp.ClientSession` cannot become our base.
    class ClientSession(aiohttp.client.ClientSession):
        """`aiohttp.ClientSession`, with the arguments and the rules of `onbudget.AsyncClient`.

        Request methods also take `policy=`, and `stream=True` to have a response as soon as its
        headers arrive. Otherwise its body is read as part of the attempt.
        """

        def __init__(
            self,
            *args: Any,
            policy: Policy | None = None,
            pool: Pool | None = None,
            attempt_log: LogPath = None,
            on_attempt: OnAttempt | None = None,
            retry_if: Callable[[aiohttp.ClientResponse], bool | Awaitable[bool]] | None = None,
            **options: Any,
        ) -> None:
            self._onbudget = ClientState(policy, attempt_log, Hooks(on_attempt, retry_if))
            if options.get("connector") is None:
                options["connector"] = Connector(pool or Pool())
            adopt(options["connector"])
            super().__init__(*args, **{"timeout": _NO_TIMEOUT, **options})
            # By itself, aiohttp would send a request again after a disconnect.
            self._retry_connection = False

        def _request(
            self, *args: Any, policy: Policy | None = None, stream: bool = False, **options: Any
        ) -> Coroutine[Any, Any, aiohttp.ClientResponse]:
            policy = self._onbudget.policy if policy is None else check_policy(policy)
            follows_redirects = options.get("allow_redirects", True)
            chain = RedirectChain(
                self._onbudget,
                policy,
                clock(),
                streamed=stream,
                follows_redirects=follows_redirects,
            )
            timeout = options.get("timeout", self._timeout)
            if timeout is None or isinstance(timeout, int | float):
                timeout = aiohttp.ClientTimeout(timeout)
            elif not isinstance(timeout, aiohttp.ClientTimeout):  # Such as aiohttp's own sentinel.
                timeout = self._timeout
            if timeout is not _NO_TIMEOUT:
                # To aiohttp, 0 also means no limit.
                waits = [each for each in (timeout.total, timeout.sock_read) if each] or [math.inf]
                chain.fit_timeouts(max(*waits, timeout.sock_connect or 0), min(waits))
            if (total := timeout.total) and 0 < total <= chain.policy.call_limit:
                chain.policy = _with_total(chain.policy, total)
                options["timeout"] = _a_moment_later(timeout)
            theirs = options.get("middlewares")
            theirs = self._middlewares if theirs is None else theirs
            hop = partial(_hop, chain, theirs or ())
            if not is_replaced(AiohttpExchange.instrumentation):
                options["middlewares"] = (hop,)
                return super()._request(*args, **options)
            options["middlewares"] = (partial(_within, not_suppressing, hop),)
            return _within(suppressing, partial(super()._request, *args, **options))

        async def close(self) -> None:
            await super().close()
            await self._onbudget.aclose()


@lru_cache(maxsize=128)
def _with_total(policy: Policy, total: float) -> Policy:
    return replace(policy, total=total)


def _a_moment_later(timeout: aiohttp.ClientTimeout) -> aiohttp.ClientTimeout:
    """aiohttp's `total` cancels the task, which would tell us nothing of the dependency. So our
    own total ends the call first. aiohttp's still limits a body that the user streams."""
    assert timeout.total is not None
    return aiohttp.ClientTimeout(
        timeout.total + 0.25,
        timeout.connect,
        timeout.sock_read,
        timeout.sock_connect,
        timeout.ceil_threshold,
    )


async def _within(
    block: Callable[[], AbstractContextManager[None]],
    send: Callable[..., Awaitable[aiohttp.ClientResponse]],
    *args: Any,
) -> aiohttp.ClientResponse:
    with block():
        return await send(*args)


def _hop(
    chain: RedirectChain,
    middlewares: Sequence[aiohttp.ClientMiddlewareType],
    request: aiohttp.ClientRequest,
    handler: aiohttp.ClientHandlerType,
) -> Awaitable[aiohttp.ClientResponse]:
    exchange = AiohttpExchange(chain, request, middlewares, handler)
    return run_async(exchange.call, exchange, loop_timers())
