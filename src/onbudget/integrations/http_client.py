"""http.client, on which urllib.request and urllib3 are built. A cut shuts the socket."""

import logging
import socket
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

from onbudget.deadlines.patching import Patches
from onbudget.deadlines.scope import current_deadline
from onbudget.errors import DeadlineExceeded
from onbudget.integrations.web.calls import (
    HttpCall,
    current_call,
    is_left_alone,
    is_logging,
    run_with,
)
from onbudget.integrations.web.sockets import SocketWait, shut
from onbudget.private_names import require

CALL_ATTRIBUTE = "_onbudget_call"
"""On a connection, from the start of a request until the response's headers have arrived."""


class _ConnectionWait(SocketWait):
    connection: Any

    def abort(self, since_cut: float) -> float:
        shut(self.connection.sock)
        return super().abort(since_cut)


_running: ContextVar[_ConnectionWait | None] = ContextVar("onbudget.http_wait", default=None)


def install(patches: Patches) -> None:
    client = import_module("http.client")  # It may not be an attribute of `http` yet.
    connection = client.HTTPConnection
    # Nothing public gives us the socket before TLS starts on it.
    require("Python", (connection("localhost"), "_create_connection"))
    with socket.socket() as sock, sock.makefile("rb", 0) as reader:
        require("Python", (reader, "_sock"))  # A response may outlive its connection.
    patches.wrap(connection, "putrequest", _begin, always=True)
    patches.wrap(connection, "connect", _connect)
    if secure := getattr(client, "HTTPSConnection", None):
        patches.wrap(secure, "connect", use_connection)
    patches.wrap(connection, "endheaders", use_connection)  # botocore waits for a 100 in it.
    patches.wrap(connection, "send", use_connection)
    patches.wrap(connection, "getresponse", partial(_get_response, patches), always=True)
    patches.wrap(logging.Handler, "handle", _log)


def _log(handle: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run_with(is_logging, True, partial(handle, *args, **kwargs))


def _begin(put: Any, connection: Any, /, method: str, url: str, *args: Any, **kwargs: Any) -> Any:
    call = vars(connection).get(CALL_ATTRIBUTE)
    if call is None or call is not current_call.get():  # Else urllib3 has begun it already.
        vars(connection)[CALL_ATTRIBUTE] = HttpCall(method, connection.host, connection.port, url)
    return put(connection, method, url, *args, **kwargs)


def use_connection(method: Any, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    running = _running.get()
    if (running is not None and running.connection is connection) or is_left_alone():
        return method(connection, *args, **kwargs)
    call = vars(connection).get(CALL_ATTRIBUTE) or HttpCall(connection.host, connection.port)
    try:
        wait = call.wait(_ConnectionWait)
        wait.connection = connection
        with wait:
            return run_with(_running, wait, partial(method, connection, *args, **kwargs))
    except DeadlineExceeded:
        vars(connection).pop(CALL_ATTRIBUTE, None)
        connection.close()
        raise


def _connect(connect: Any, connection: Any, /) -> Any:
    create = connection._create_connection
    connection._create_connection = partial(open_socket, create)
    try:
        return use_connection(connect, connection)
    finally:
        connection._create_connection = create


def open_socket(create: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A hook for a function like `socket.create_connection`."""
    if (wait := _running.get()) is None or len(args) < 2 or is_left_alone():
        return create(*args, **kwargs)
    address, own, *more = args
    if not isinstance(own, int | float | None):
        own = socket.getdefaulttimeout()
    sock = wait.dial(lambda timeout: create(address, timeout, *more, **kwargs), own, TimeoutError)
    sock.settimeout(own)
    wait.follow(sock)
    return sock


def _get_response(patches: Patches, get: Any, connection: Any, /, *args: Any, **kwargs: Any) -> Any:
    if current_deadline.get() is None:
        response = get(connection, *args, **kwargs)
    else:
        response = use_connection(get, connection, *args, **kwargs)
    call = vars(connection).pop(CALL_ATTRIBUTE, None)
    reader: Any = getattr(getattr(response, "fp", None), "raw", None)
    if call is not None and type(reader) is socket.SocketIO and not is_left_alone():
        vars(reader).update(call=call, patches=patches)
        reader.__class__ = _BodyReader
    return response


class _BodyReader(socket.SocketIO):
    """Every way to read a body ends here. The deadline is that of whoever reads."""

    call: HttpCall
    patches: Patches
    _sock: socket.socket

    def readinto(self, buffer: Any) -> int | None:
        self.call.raise_if_cut()
        if current_deadline.get() is None or not self.patches.active:
            return super().readinto(buffer)
        wait = self.call.wait(SocketWait)
        wait.sock = self._sock
        try:
            with wait:
                return super().readinto(buffer)
        except DeadlineExceeded:
            shut(self._sock)  # The rest of this body must not answer the next request.
            raise
