"""Pass idle connections from a worker that is being replaced to one that serves.

To close one instead would fail a request that is on its way, and no moment is safe for that.
"""

import asyncio
import errno
import os
import socket
from typing import NamedTuple, Self

from onbudget.serve.connection import Connection


class MovableConnection(Connection):
    _adopted = False

    def adopted(self) -> Self:
        self._adopted = True
        return self

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self._adopted:
            self._headers_since = None  # It is between two requests, so `idle_timeout` applies.

    @property
    def idle(self) -> bool:
        """Nothing is half read or half written, so the socket is all there is to it."""
        between_requests = self.scope is None or (
            self._headers_since is None
            and self._body_since is None
            and self.cycle.response_complete
        )
        return between_requests and not (
            self.transport.is_closing() or self.transport.get_write_buffer_size()
        )


class Handover(NamedTuple):
    """A queue of sockets that all workers share."""

    outbox: socket.socket
    inbox: socket.socket

    def send(self, connection: MovableConnection) -> bool:
        """False if the queue is full for now."""
        fd = connection.transport.get_extra_info("socket").fileno()
        try:
            socket.send_fds(self.outbox, [b"."], [fd])
        except OSError:
            return False
        connection.transport.abort()  # This closes only our handle, and the client sees nothing.
        return True

    def receive(self) -> socket.socket:
        _, fds, _, _ = socket.recv_fds(self.inbox, 1, 1)
        if not fds:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])
