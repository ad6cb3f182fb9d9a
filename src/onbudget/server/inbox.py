"""A request's `receive`, shared between the app and the watch for a caller that leaves."""

import asyncio
from collections import deque

from onbudget.server.asgi import Message, Receive

READ_AHEAD = 1024 * 1024


class Inbox:
    """Only `receive` tells of a disconnect, and the body comes first. So the watch reads ahead,
    and keeps what it read for the app."""

    __slots__ = ("_ahead", "_receive", "_turn", "body_read", "gone")

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._ahead: deque[Message] = deque()
        self._turn = asyncio.Lock()
        self.body_read = self.gone = False

    async def get(self) -> Message:
        if not self._ahead:
            async with self._turn:
                if not self._ahead:
                    return await self._pull()
        return self._ahead.popleft()

    def put_back(self, message: Message) -> None:
        self._ahead.appendleft(message)

    async def caller_leaves(self) -> bool:
        """Wait for a disconnect. False if it cannot be watched for: too much body is unread."""
        room = READ_AHEAD
        while room > 0 and not self.gone:
            async with self._turn:
                message = await self._pull()
                if not self.gone:
                    self._ahead.append(message)
                    room -= max(len(message.get("body", b"")), 4096)
        return self.gone

    async def _pull(self) -> Message:
        if self.gone:
            return {"type": "http.disconnect"}
        message = await self._receive()
        self.gone = message["type"] == "http.disconnect"
        self.body_read = self.body_read or not (self.gone or message.get("more_body"))
        return message
