"""The types of httpx2's methods with `policy=` added. Only a type checker imports this module."""

# mypy: disable-error-code="empty-body"

import ssl
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import _AsyncGeneratorContextManager, _GeneratorContextManager
from typing import Any, Generic, TypeAlias, TypedDict, TypeVar, Unpack

import httpx2
from httpx2 import URL, EventSource, Request, Response, _types
from httpx2._client import EventHook, UseClientDefault
from httpx2.websockets import AsyncWebSocketSession, WebSocketSession

from onbudget.client.pool_settings import Pool
from onbudget.client.state import LogPath
from onbudget.retries.hooks import OnAttempt
from onbudget.retries.policy import Policy

Transport = TypeVar("Transport")
Verdict = TypeVar("Verdict")
Sent = TypeVar("Sent")
Streamed = TypeVar("Streamed")
Events = TypeVar("Events")
Socket = TypeVar("Socket")


class _Common(TypedDict, total=False):
    policy: Policy | None
    params: _types.QueryParamTypes | None
    headers: _types.HeaderTypes | None
    cookies: _types.CookieTypes | None


class ClientOptions(_Common, Generic[Transport, Verdict], total=False):
    pool: Pool | None
    attempt_log: LogPath
    on_attempt: OnAttempt | None
    retry_if: Callable[[Response], Verdict] | None
    auth: _types.AuthTypes | None
    base_url: URL | str
    cert: _types.CertTypes | None
    default_encoding: str | Callable[[bytes], str | None]
    event_hooks: Mapping[str, list[EventHook]] | None
    follow_redirects: bool
    http1: bool
    http2: bool
    limits: httpx2.Limits
    max_redirects: int
    mounts: Mapping[str, Transport | None] | None
    proxy: _types.ProxyTypes | None
    timeout: _types.TimeoutTypes
    transport: Transport | None
    trust_env: bool
    verify: ssl.SSLContext | str | bool


SyncOptions: TypeAlias = ClientOptions[httpx2.BaseTransport, bool]
AsyncOptions: TypeAlias = ClientOptions[httpx2.AsyncBaseTransport, bool | Awaitable[bool]]


class SendOptions(TypedDict, total=False):
    auth: _types.AuthTypes | UseClientDefault | None
    follow_redirects: bool | UseClientDefault


class _Head(_Common, total=False):
    timeout: _types.TimeoutTypes | UseClientDefault
    extensions: _types.RequestExtensions | None


class _Build(_Head, total=False):
    content: _types.RequestContent | None
    data: _types.RequestData | None
    files: _types.RequestFiles | None
    json: Any


class _NoBody(_Head, SendOptions): ...


class _Body(_Build, SendOptions): ...


class _Sse(_Body, total=False):
    method: str
    max_event_size: int | None


class _WebSocket(_NoBody, total=False):
    max_message_size_bytes: int
    queue_size: int
    keepalive_ping_interval_seconds: float | None
    keepalive_ping_timeout_seconds: float | None
    subprotocols: list[str] | None


class _Methods(Generic[Sent, Streamed, Events, Socket]):
    def build_request(self, method: str, url: URL | str, **options: Unpack[_Build]) -> Request: ...
    def request(self, method: str, url: URL | str, **options: Unpack[_Body]) -> Sent: ...
    def stream(self, method: str, url: URL | str, **options: Unpack[_Body]) -> Streamed: ...
    def sse(self, url: URL | str, **options: Unpack[_Sse]) -> Events: ...
    def websocket(self, url: URL | str, **options: Unpack[_WebSocket]) -> Socket: ...
    def get(self, url: URL | str, **options: Unpack[_NoBody]) -> Sent: ...
    def post(self, url: URL | str, **options: Unpack[_Body]) -> Sent: ...

    head = options = delete = get
    put = patch = query = post


_With: TypeAlias = _GeneratorContextManager[Sent, None, None]
_AsyncWith: TypeAlias = _AsyncGeneratorContextManager[Sent, None]
_Sync: TypeAlias = _Methods[Response, _With[Response], _With[EventSource], _With[WebSocketSession]]
_Async: TypeAlias = _Methods[
    Coroutine[Any, Any, Response],
    _AsyncWith[Response],
    _AsyncWith[EventSource],
    _AsyncWith[AsyncWebSocketSession],
]


# A type checker reports here any argument that httpx2 has and `_Methods` lacks.
class SyncBase(_Sync, httpx2.Client): ...


class AsyncBase(_Async, httpx2.AsyncClient): ...
