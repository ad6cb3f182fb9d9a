"""What a WSGI app gives to `start_response`, as the start of an ASGI response."""

from onbudget.middleware.asgi import Message, is_event_stream

_THE_SERVERS = (b"date", b"transfer-encoding")


class Head:
    __slots__ = ("is_event_stream", "length", "message")

    def __init__(self, status: str, headers: list[tuple[str, str]]) -> None:
        code, fields = int(status[:3]), []
        bodiless = code in (204, 304)
        self.length = 0 if bodiless else None
        """How long the body may be."""
        self.is_event_stream = False
        for text_name, text in headers:
            name = text_name.strip().lower().encode("latin-1")
            value = text.strip().encode("latin-1")
            if name == b"content-length":
                if bodiless and value != b"0":  # uvicorn would insist on such a body.
                    continue
                self.length = int(value)
            elif name == b"content-type":
                self.is_event_stream = is_event_stream(value)
            elif name in _THE_SERVERS:
                continue
            fields.append((name, value))
        self.message: Message = {"type": "http.response.start", "status": code, "headers": fields}
