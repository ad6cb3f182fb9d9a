"""A request's `receive`, shared between the app and the watch for a caller that leaves."""

import asyncio
from collections import deque

from onbudget.middleware.asgi import Message, Receive

READ_AHEAD = 1024 * 1024
_LEAST_COST = 4096
"""What a message counts as, however short its body is."""


class Inbox:
    """Only `receive` tells of a disconnect, and the body comes first. Most servers also drop the
    unread body of a caller that has left. So the watch reads ahead, and keeps what it read."""

    __slots__ = ("_ahead", "_error", "_receive", "_room", "_taken", "_turn", "body_read", "gone")

    def __init__(self, receive: Receive, *, read_ahead: bool) -> None:
        """Without `read_ahead`, the watch waits until the app has begun to read."""
        self._receive = receive
        self._ahead: deque[Message] = deque()
        self._turn = asyncio.Lock()
        self._room = READ_AHEAD if read_ahead else 0
        self._taken: asyncio.Event | None = None
        self._error: Exception | None = None
        self.body_read = self.gone = False

    @property
    def body_delivered(self) -> bool:
        return self.body_read and not self._ahead

    async def get(self) -> Message:
        if not self._ahead:
            async with self._turn:
                if not self._ahead:
                    self._make_room(READ_AHEAD - self._room)
                    return await self._pull()
        self._make_room(_cost(self._ahead[0]))
        return self._ahead.popleft()

    def put_back(self, message: Message) -> None:
        self._ahead.appendleft(message)
        self._room -= _cost(message)

    async def caller_leaves(self) -> bool:
        """Wait for a disconnect. False if `receive` fails, which the app hears at its next read."""
        while not self.gone:
            if self._room <= 0:
                self._taken = asyncio.Event()
                await self._taken.wait()
                continue
            async with self._turn:
                try:
                    message = await self._pull()
                except Exception as error:  # Such as the framework's limit on the body's size.
                    self._error = error
                    return False
                if not self.gone:
                    self._ahead.append(message)
                    self._room -= _cost(message)
        return True

    def _make_room(self, size: int) -> None:
        self._room += size
        if self._taken is not None:
            self._taken.set()

    async def _pull(self) -> Message:
        if self._error is not None:
            raise self._error
        if self.gone:
            return {"type": "http.disconnect"}
        message = await self._receive()
        self.gone = message["type"] == "http.disconnect"
        self.body_read = self.body_read or not (self.gone or message.get("more_body"))
        return message


def _cost(message: Message) -> int:
    return max(len(message.get("body", b"")), _LEAST_COST)
