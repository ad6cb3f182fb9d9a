"""uvicorn's `receive` and `send` for one request, with some corrections."""

import socket
import struct
from collections.abc import Awaitable, Iterable
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle

from onbudget.middleware.asgi import HeaderField, is_event_stream


class Exchange(RequestResponseCycle):
    """A body that has arrived whole is given to the app before the news that its caller left."""

    _body_given = False
    _response_headers: Iterable[HeaderField] = ()

    @property
    def sends_events(self) -> bool:
        return not self.response_complete and any(
            name.lower() == b"content-type" and is_event_stream(value)
            for name, value in self._response_headers
        )

    def send(self, message: Any) -> Awaitable[None]:  # type: ignore[override]
        if not self.response_started:
            self._response_headers = message.get("headers", ())
        return RequestResponseCycle.send(self, message)

    async def receive(self) -> Any:
        message = await RequestResponseCycle.receive(self)
        if message["type"] == "http.request":
            self._body_given = not self.more_body
        elif not (self.more_body or self._body_given or self.response_complete):
            self._body_given, body, self.body = True, bytes(self.body), bytearray()
            return {"type": "http.request", "body": body, "more_body": False}
        return message


class ExpectingExchange(Exchange):
    """A caller that gets its answer in place of `100 Continue` may or may not send its body.
    We could not tell that body from its next request, so the connection ends."""

    async def send(self, message: Any) -> None:
        if self.waiting_for_100_continue and self.more_body:
            self.keep_alive = False
        await super().send(message)


class Http10Exchange(Exchange):
    """HTTP/1.0 has no chunks. A response without a length ends with its connection."""

    _unframed = False

    async def run_asgi(self, app: Any) -> None:
        self.waiting_for_100_continue = False  # It has no such status either.
        await super().run_asgi(app)
        if self._unframed and not (self.response_complete or self.disconnected):
            # Only a reset tells the caller that what it has is not the whole response.
            if sock := self.transport.get_extra_info("socket"):
                with suppress(OSError):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start" and not self.response_started:
            fields = [f for f in message.get("headers", ()) if f[0].lower() != b"transfer-encoding"]
            message = {**message, "headers": fields}
            sized = any(name.lower() == b"content-length" for name, _ in fields)
            if not sized and message["status"] not in (204, 304):
                self._unframed, self.chunked_encoding = True, False
        elif self._unframed:
            self.expected_content_length = len(message.get("body", b""))
        await super().send(message)
