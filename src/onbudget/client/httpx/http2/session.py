"""The state of one HTTP/2 connection. It does no I/O: bytes go in, and bytes come out."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Any

import h2.config
import h2.connection
import h2.events
import h2.exceptions
import h2.stream
import httpcore2
from h2.errors import ErrorCodes
from h2.settings import SettingCodes, Settings

from onbudget.client.current import current_attempt
from onbudget.client.httpx.sockets import NotProcessed
from onbudget.private_names import require

# h2 has no setting to go on after a GOAWAY, or to fail only one stream for a wrong length.
require("h2", (h2.connection.H2Connection, "_receive_goaway_frame"))
require("h2", (h2.stream.H2Stream, "_track_content_length"))

MAX_STREAMS = 100
READ_SIZE = 64 * 1024
# The connection's window is larger than all its streams' together, so an unread one blocks none.
_STREAM_WINDOW = 8 * 2**20
_CONNECTION_WINDOW = 2**31 - 1


class _Connection(h2.connection.H2Connection):
    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[h2.events.Event]]:
        # h2 would accept no further frame. But the streams up to the last id are still answered.
        event = h2.events.ConnectionTerminated()
        event.error_code, event.last_stream_id = frame.error_code, frame.last_stream_id
        return [], [event]


class Stream:
    """One request and its response. `changed` is set whenever it may have something new."""

    def __init__(self, number: int, request: Any, has_body: bool) -> None:
        self.number, self.request, self.sending = number, request, has_body
        self.changed = asyncio.Event()
        self.body_begun = self.ended = False
        self.missing: int | None = None
        """The bytes that its Content-Length promises, and that have not come."""
        self.head: tuple[int, list[tuple[bytes, bytes]]] | None = None
        self.chunks: deque[h2.events.DataReceived] = deque()
        self.error: Exception | None = None

    def fail(self, error: Exception) -> None:
        self.sending = False
        if not self.ended:
            self.error = self.error or error
        self.changed.set()

    def refuse(self, why: str, *, resend: bool) -> None:
        """The server promises that it has not processed this stream (RFC 9113, section 8.7)."""
        if self.head is not None:
            self.fail(httpcore2.RemoteProtocolError(why))
        else:
            self.fail(httpcore2.ConnectionNotAvailable() if resend else NotProcessed(why))

    def has_head(self) -> bool:
        if self.head is None and self.error is not None:
            current = current_attempt.get()
            spent = self.body_begun and (current is None or current[0].repeat == "never")
            if spent and isinstance(self.error, httpcore2.ConnectionNotAvailable | NotProcessed):
                raise httpcore2.RemoteProtocolError("The server refused the HTTP/2 stream.")
            raise self.error
        return self.head is not None

    def has_data(self) -> bool:
        if not self.chunks and self.error is not None:
            raise self.error
        return bool(self.chunks) or self.ended

    def response(self, body: Any, network: object) -> httpcore2.Response:
        assert self.head is not None
        info = {"http_version": b"HTTP/2", "network_stream": network, "stream_id": self.number}
        return httpcore2.Response(self.head[0], headers=self.head[1], content=body, extensions=info)


class Session:
    def __init__(self) -> None:
        self._h2 = _Connection(h2.config.H2Configuration(validate_inbound_headers=False))
        self._h2.local_settings = Settings(
            client=True,
            initial_values={
                SettingCodes.ENABLE_PUSH: 0,
                SettingCodes.INITIAL_WINDOW_SIZE: _STREAM_WINDOW,
                SettingCodes.MAX_HEADER_LIST_SIZE: 65536,
            },
        )
        del self._h2.local_settings[SettingCodes.ENABLE_CONNECT_PROTOCOL]  # Some servers reject it.
        self._h2.initiate_connection()
        self._h2.increment_flow_control_window(
            _CONNECTION_WINDOW - self._h2.inbound_flow_control_window
        )
        self.streams: dict[int, Stream] = {}
        self.available = True
        """Whether it takes new streams."""
        self.max_streams: int | None = None
        """`None` until the server's settings arrive."""

    def open(self, request: httpcore2.Request) -> Stream:
        if not self.available or len(self.streams) >= (self.max_streams or 1):
            raise httpcore2.ConnectionNotAvailable
        fields = [(name.lower(), value) for name, value in request.headers]
        named = dict(fields)
        if b"host" not in named:
            raise httpcore2.LocalProtocolError("The request has no Host header.")
        has_body = b"content-length" in named or b"transfer-encoding" in named
        headers = [
            (b":method", request.method),
            (b":authority", named[b"host"]),
            (b":scheme", request.url.scheme),
            (b":path", request.url.target),
            *(field for field in fields if field[0] not in (b"host", b"transfer-encoding")),
        ]
        try:
            stream = Stream(self._h2.get_next_available_stream_id(), request, has_body)
            self._h2.send_headers(stream.number, headers, end_stream=not has_body)
        except h2.exceptions.ProtocolError as error:
            self.available = False  # The header table may no longer match the server's.
            full = h2.exceptions.NoAvailableStreamIDError | h2.exceptions.TooManyStreamsError
            if isinstance(error, full):
                raise httpcore2.ConnectionNotAvailable from None
            raise httpcore2.LocalProtocolError(error) from error
        # h2 would fail the whole connection for one wrong length, and for a 304 with a right one.
        vars(self._h2.streams[stream.number])["_track_content_length"] = lambda *_: None
        self.streams[stream.number] = stream
        return stream

    def can_send(self, stream: Stream) -> bool:
        """Whether `send` has room, or nothing more to do."""
        return not stream.sending or self._h2.local_flow_control_window(stream.number) > 0

    def send(self, stream: Stream, data: memoryview) -> memoryview:
        """Queue as much of the body as the server has room for. Returns the rest."""
        if not stream.sending:
            return data[:0]
        room = self._h2.local_flow_control_window(stream.number)
        size = min(room, self._h2.max_outbound_frame_size)
        self._h2.send_data(stream.number, bytes(data[:size]))
        return data[size:]

    def end_request(self, stream: Stream) -> None:
        if stream.sending:
            stream.sending = False
            self._h2.end_stream(stream.number)

    def read(self, stream: Stream) -> bytes:
        """The next piece of the body, which the server may then replace with more."""
        chunk = stream.chunks.popleft()
        self._h2.acknowledge_received_data(chunk.flow_controlled_length, stream.number)
        return chunk.data

    def close_stream(self, stream: Stream) -> None:
        """Forget a stream. If it is unfinished, the server is told to stop."""
        if self.streams.pop(stream.number, None) is not None:
            with suppress(h2.exceptions.ProtocolError):  # It was finished.
                self._h2.reset_stream(stream.number, ErrorCodes.CANCEL)
            while stream.chunks:
                self.read(stream)
            stream.fail(httpcore2.ReadError("The response was closed."))

    def fail(self, error: Exception | None = None) -> None:
        self.available, error = False, error or httpcore2.ReadError("The connection was closed.")
        for stream in self.streams.values():
            stream.fail(type(error)(*error.args))  # A copy, because raising changes an error.

    def receive(self, data: bytes) -> None:
        if not data:
            raise httpcore2.RemoteProtocolError("Server disconnected")
        try:
            for event in self._h2.receive_data(data):
                self._handle(event)
        except (h2.exceptions.ProtocolError, KeyError, ValueError) as error:
            raise httpcore2.RemoteProtocolError(f"Invalid HTTP/2: {error!r}") from error

    def _handle(self, event: h2.events.Event) -> None:
        if stream := self.streams.get(getattr(event, "stream_id", 0)):
            self._handle_for(stream, event)
            stream.changed.set()
        elif isinstance(event, h2.events.ConnectionTerminated):
            self.available, last = False, event.last_stream_id or 0
            for stream in self.streams.values():
                if stream.number > last:
                    # A server that took no stream at all gets the backoff of an ordinary retry.
                    stream.refuse("The server closed the HTTP/2 connection.", resend=last > 0)
        elif isinstance(event, h2.events.RemoteSettingsChanged | h2.events.WindowUpdated):
            if isinstance(event, h2.events.RemoteSettingsChanged):
                allowed = self._h2.remote_settings.max_concurrent_streams
                self.max_streams = max(min(allowed, MAX_STREAMS), 1)
            for stream in self.streams.values():
                if stream.sending:
                    stream.changed.set()

    def _handle_for(self, stream: Stream, event: h2.events.Event) -> None:
        if isinstance(event, h2.events.ResponseReceived):
            fields = [(bytes(name), bytes(value)) for name, value in event.headers]
            status = int(dict(fields)[b":status"])
            stream.head = status, [field for field in fields if not field[0].startswith(b":")]
            length = dict(fields).get(b"content-length", b"")
            if length.isdigit() and stream.request.method != b"HEAD" and status not in (204, 304):
                stream.missing = int(length)
        elif isinstance(event, h2.events.DataReceived):
            stream.chunks.append(event)
            if stream.missing is not None:
                stream.missing -= len(event.data)
        elif isinstance(event, h2.events.StreamEnded) and stream.missing:
            stream.fail(httpcore2.RemoteProtocolError("The body is not as long as it should be."))
        elif isinstance(event, h2.events.StreamEnded):
            stream.ended, stream.sending = True, False  # An early answer ends the upload.
        elif isinstance(event, h2.events.StreamReset):
            if event.error_code == ErrorCodes.REFUSED_STREAM:
                stream.refuse("The server refused the HTTP/2 stream.", resend=False)
            else:
                why = f"The server reset the HTTP/2 stream: {event.error_code!r}."
                stream.fail(httpcore2.RemoteProtocolError(why))
