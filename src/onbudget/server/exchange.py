"""uvicorn's `receive` and `send` for one request, with two corrections."""

from typing import Any

from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class Exchange(RequestResponseCycle):
    """A body that has arrived whole is given to the app before the news that its caller left."""

    _body_given = False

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
