"""Turn the arguments of `start_response` into the start of an ASGI response."""

from onbudget.middleware.asgi import Message, is_event_stream

_SET_BY_SERVER = (b"date", b"transfer-encoding")


class ResponseHead:
    def __init__(self, status: str, headers: list[tuple[str, str]]) -> None:
        code, fields = int(status[:3]), []
        bodiless = code in (204, 304)
        self.length = 0 if bodiless else None
        self.is_event_stream = False
        for text_name, text in headers:
            name = text_name.strip().lower().encode("latin-1")
            value = text.strip().encode("latin-1")
            if name == b"content-length":
                if bodiless and value != b"0":  # uvicorn would require a body of that length.
                    continue
                self.length = int(value)
            elif name == b"content-type":
                self.is_event_stream = is_event_stream(value)
            elif name in _SET_BY_SERVER:
                continue
            fields.append((name, value))
        self.message: Message = {"type": "http.response.start", "status": code, "headers": fields}
