"""Decide whether a server calls the app, or a test client in the same process.

If a server is taken for a test client, its keys are lost. So a call that may be from either counts
as a server's.
"""

import asyncio
from ipaddress import ip_address
from weakref import WeakSet

from onbudget.middleware.asgi import Scope

_HTTPX_CLIENT = ("127.0.0.1", 123)
"""The peer that `ASGITransport` reports by default."""

server_loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
"""The loops that run a server. An in-process call on one of them comes from a served app."""


def is_from_server(scope: Scope) -> bool:
    if "asgi" not in scope:  # Servers must set this. Starlette's and Litestar's clients do not.
        return False
    if "spec_version" in scope["asgi"]:
        return True
    # Daphne omits that, as httpx does. But it gives a socket's address, or None for a Unix socket.
    if "server" not in scope or scope.get("client") == _HTTPX_CLIENT:
        return False
    return scope["server"] is None or _is_socket_address(*scope["server"][:2])


def _is_socket_address(host: str, port: object) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return host.startswith("/")
    return isinstance(port, int)  # Django's test client gives a string.
