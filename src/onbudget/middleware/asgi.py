"""ASGI's types, and ways to read a request's headers."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any, TypeAlias

Scope: TypeAlias = MutableMapping[str, Any]
Message: TypeAlias = MutableMapping[str, Any]
Receive: TypeAlias = Callable[[], Awaitable[Message]]
Send: TypeAlias = Callable[[Message], Awaitable[None]]
App: TypeAlias = Callable[[Scope, Receive, Send], Awaitable[None]]
HeaderField: TypeAlias = tuple[bytes, bytes]


async def discard(message: Message) -> None:
    """The `send` of a handler whose caller has already been sent another response."""


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key == name:
            return bytes(value)
    return None


def has_body(scope: Scope) -> bool:
    length = header(scope, b"content-length")
    return length != b"0" if length else header(scope, b"transfer-encoding") is not None


def is_event_stream(content_type: bytes) -> bool:
    return content_type.lower().startswith(b"text/event-stream")
