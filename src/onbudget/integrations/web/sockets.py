"""End a wait on a blocking socket, from the look-up of its name to its last read."""

import math
import socket
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from onbudget.client.blocking import in_thread
from onbudget.deadlines.aborting import SyncWait
from onbudget.deadlines.blocks import POLL_INTERVAL
from onbudget.integrations.web.calls import may_be_cut

T = TypeVar("T")

_MARGIN = 0.1


def shut(sock: Any) -> None:
    """Wake whoever waits on it. `SSLSocket.shutdown` would drop the TLS state under that thread."""
    sock = getattr(sock, "socket", sock)  # urllib3's wrappers, for pyOpenSSL and for TLS in TLS.
    if isinstance(sock, socket.socket):
        with suppress(OSError):
            socket.socket.shutdown(sock, socket.SHUT_RDWR)


class SocketWait(SyncWait):
    keeps_result = False  # A socket that was shut reads as the end of the body.
    sock: Any = None
    _duplicate: socket.socket | None = None

    def abort(self, since_cut: float) -> float:
        shut(self.sock)
        return POLL_INTERVAL  # The socket may be still to come.

    def follow(self, sock: Any) -> None:
        """Use a socket on which TLS may start. That takes its descriptor, so we keep a copy."""
        if type(sock) is socket.socket:
            self._close_duplicate()
            sock = self._duplicate = sock.dup()
        self.sock = sock

    def _close_duplicate(self) -> None:
        if self._duplicate is not None:
            self.sock = None
            self._duplicate.close()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            super().__exit__(kind, error, traceback)
        finally:
            self._close_duplicate()

    def dial(
        self, connect: Callable[[float | None], T], own: float | None, expired: type[Exception]
    ) -> T:
        """Call `connect(timeout)` in a thread that we can abandon, because nothing interrupts a
        name look-up. Its timeout ends that thread soon after the deadline."""
        if not may_be_cut(self):
            return connect(own)
        allowed = max(self.left(), 0) + _MARGIN
        is_own = (math.inf if own is None else own) <= allowed
        job = in_thread(partial(copy_context().run, connect, own if is_own else allowed))
        while not futures.wait([job], self.timeout(POLL_INTERVAL)).done:
            if self.was_cut:
                job.add_done_callback(_close_result)
                raise expired("timed out")
        if not is_own and isinstance(job.exception(), expired) and self.left() > allowed:
            return self.dial(connect, own, expired)  # The deadline has been lifted since.
        return job.result()


def _close_result(job: futures.Future[Any]) -> None:
    if job.exception() is None:
        job.result().close()
