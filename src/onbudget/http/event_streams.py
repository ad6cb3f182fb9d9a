"""Tell the content of a `text/event-stream` from its keep-alive pings."""

EVENT_STREAM = "text/event-stream"

_BOM = b"\xef\xbb\xbf"
_KEPT = 16
"""This much of a line says what it is. It is more than a byte order mark and `event: ping`."""


class EventScanner:
    """Reads a stream in pieces of any size, and keeps only the start of one line.

    An event is content if it has data and is not named `ping`. It counts once it is complete,
    because its name may follow its data, and because a reader can do nothing with half of it.
    """

    def __init__(self) -> None:
        self._line = b""
        self._first_line = True
        self._after_cr = self._has_data = self._is_ping = False

    def feed(self, piece: bytes) -> bool:
        """Returns whether `piece` completes an event that is content."""
        if not piece:
            return False
        if self._after_cr:  # The two bytes of a CRLF may arrive apart.
            piece = piece.removeprefix(b"\n")
        self._after_cr, found = piece.endswith(b"\r"), False
        for part in piece.splitlines(keepends=True):
            self._line = (self._line + part[:_KEPT].rstrip(b"\r\n"))[:_KEPT]
            if part.endswith((b"\r", b"\n")):
                found |= self._end_line()
        return found

    def _end_line(self) -> bool:
        line, self._line = self._line, b""
        if self._first_line:
            line, self._first_line = line.removeprefix(_BOM), False
        if not line:
            is_content = self._has_data and not self._is_ping
            self._has_data = self._is_ping = False
            return is_content
        name, _, value = line.partition(b":")
        value = value.removeprefix(b" ")
        if name == b"data" and value:
            self._has_data = True
        elif name == b"event":
            self._is_ping = value == b"ping"
        return False
