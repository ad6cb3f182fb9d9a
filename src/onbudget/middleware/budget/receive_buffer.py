"""A request's `receive`, shared between the app and the watch for a disconnect."""

import asyncio
from collections import deque

from onbudget.middleware.asgi import Message, Receive

READ_AHEAD = 1024 * 1024
_MIN_COST = 4096
"""A message counts as at least this many bytes, however short its body is."""


class ReceiveBuffer:
    """A disconnect shows only in `receive`, after the body. Most servers also drop the unread body
    of a caller that has left. So the watch reads ahead, and keeps what it has read."""

    def __init__(self, receive: Receive, *, read_ahead: bool) -> None:
        """Without `read_ahead`, the watch waits until the app has begun to read."""
        self._receive = receive
        self._messages: deque[Message] = deque()
        self._lock = asyncio.Lock()
        self._room = READ_AHEAD if read_ahead else 0
        self._has_room: asyncio.Event | None = None
        self._error: Exception | None = None
        self.body_read = self.disconnected = False

    @property
    def body_delivered(self) -> bool:
        return self.body_read and not self._messages

    async def get(self) -> Message:
        if not self._messages:
            async with self._lock:
                if not self._messages:
                    self._make_room(READ_AHEAD - self._room)
                    return await self._pull()
        self._make_room(_cost(self._messages[0]))
        return self._messages.popleft()

    def put_back(self, message: Message) -> None:
        self._messages.appendleft(message)
        self._room -= _cost(message)

    async def wait_for_disconnect(self) -> bool:
        """Returns False if `receive` raises. The app's next read then raises too."""
        while not self.disconnected:
            if self._room <= 0:
                self._has_room = asyncio.Event()
                await self._has_room.wait()
                continue
            async with self._lock:
                try:
                    message = await self._pull()
                except Exception as error:  # Such as the framework's limit on the body's size.
                    self._error = error
                    return False
                if not self.disconnected:
                    self._messages.append(message)
                    self._room -= _cost(message)
        return True

    def _make_room(self, size: int) -> None:
        self._room += size
        if self._has_room is not None:
            self._has_room.set()

    async def _pull(self) -> Message:
        if self._error is not None:
            raise self._error
        if self.disconnected:
            return {"type": "http.disconnect"}
        message = await self._receive()
        self.disconnected = message["type"] == "http.disconnect"
        self.body_read = self.body_read or not (self.disconnected or message.get("more_body"))
        return message


def _cost(message: Message) -> int:
    return max(len(message.get("body", b"")), _MIN_COST)
