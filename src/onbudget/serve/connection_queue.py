"""Pass idle connections from a worker that is being replaced to one that still serves.

Closing an idle connection is never safe, because a request may already be on its way.
"""

import errno
import os
import socket
from typing import NamedTuple


class ConnectionQueue(NamedTuple):
    """A pair of Unix sockets that carries file descriptors. All workers share it."""

    writer: socket.socket
    reader: socket.socket

    def put(self, fd: int) -> bool:
        """Return False if the queue is full."""
        try:
            socket.send_fds(self.writer, [b"."], [fd])
        except OSError:
            return False
        return True

    def get(self) -> socket.socket:
        _, fds, _, _ = socket.recv_fds(self.reader, 1, 1)
        if not fds:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        os.set_inheritable(fds[0], False)
        return socket.socket(fileno=fds[0])
