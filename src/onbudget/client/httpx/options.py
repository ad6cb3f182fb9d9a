"""Add our arguments to httpx2's, in a way that a type checker can follow."""

import functools
import inspect
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Protocol, TypedDict, TypeVar, Unpack, cast

import httpx2

from onbudget.client.pool_settings import Pool
from onbudget.client.state import LogPath, check_policy
from onbudget.retries.hooks import OnAttempt
from onbudget.retries.policy import Policy

R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)

POLICY = "onbudget.policy"


class _Options(TypedDict, total=False):
    policy: Policy | None
    auth: Any
    cookies: Any
    follow_redirects: bool
    headers: Any
    params: Any
    timeout: Any


class ClientOptions(_Options, total=False):
    pool: Pool | None
    attempt_log: LogPath
    on_attempt: OnAttempt | None
    retry_if: Callable[[httpx2.Response], bool | Awaitable[bool]] | None
    base_url: httpx2.URL | str
    cert: Any
    default_encoding: Any
    event_hooks: Any
    http1: bool
    http2: bool
    limits: httpx2.Limits
    max_redirects: int
    mounts: Mapping[str, Any] | None
    proxy: Any
    transport: Any
    trust_env: bool
    verify: Any


class RequestOptions(_Options, total=False):
    content: Any
    data: Any
    extensions: Any
    files: Any
    json: Any


class Verb(Protocol[R_co]):
    def __call__(self, url: httpx2.URL | str, **options: Unpack[RequestOptions]) -> R_co: ...


def takes_policy(method: Callable[..., R]) -> Callable[..., R]:
    """Add `policy=` to the request method of httpx2 that the class attribute is named after."""
    return cast(Callable[..., R], _Override(method))


def verb(method: Callable[..., R]) -> Verb[R]:
    return cast(Verb[R], _Override(method))


class _Override:
    """Puts a function in its own place. That one looks up httpx2's method at each call, as any
    subclass does, so `mock.patch` reaches it, and only while the patch lasts."""

    def __init__(self, method: object) -> None:
        self._method = method

    def __set_name__(self, owner: Any, name: str) -> None:
        def call(client: Any, /, *args: Any, policy: Policy | None = None, **options: Any) -> Any:
            if policy is not None:
                extensions = options.get("extensions") or {}
                options["extensions"] = {**extensions, POLICY: check_policy(policy)}
            return getattr(super(owner, client), name)(*args, **options)

        async def call_async(*args: Any, **options: Any) -> Any:
            return await call(*args, **options)

        awaited = hasattr(owner, "aclose") and name not in ("build_request", "sse", "stream")
        wrapper: Any = call_async if awaited else call
        if inspect.isfunction(self._method) and self._method.__module__.startswith("httpx2"):
            functools.update_wrapper(wrapper, self._method)
        setattr(owner, name, wrapper)
