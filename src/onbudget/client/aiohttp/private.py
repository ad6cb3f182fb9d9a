"""The private names of aiohttp that we use. Without this check, a renamed method that we override
would turn retries and deadlines off silently."""

import aiohttp.client
from aiohttp.base_protocol import BaseProtocol

from onbudget.private_names import require


def check() -> None:
    require(
        "aiohttp",
        # A middleware cannot see that redirects belong together, and cannot take `policy=`.
        (aiohttp.client.ClientSession, "_request"),
        # Nothing public chooses a pooled connection or orders a name's addresses. `TraceConfig`
        # would report the phases of an attempt, but it slows down every request.
        (aiohttp.connector.TCPConnector, "_get _resolve_host"),
        (aiohttp.connector.TCPConnector, "_wait_for_available_connection _create_connection"),
        # These are not documented. We need them to time an upload, and to store a body.
        (aiohttp.client_reqrep.ClientRequest, "write_bytes"),
        (BaseProtocol, "resume_reading"),
        (aiohttp.streams.StreamReader, "_buffer _buffer_offset _size _exception"),
        # Nothing public tells the time spent waiting for a stream from the time spent using it.
        (aiohttp.streams.StreamReader, "_wait _eof"),
    )


def check_session(session: aiohttp.ClientSession) -> None:
    """These are set on instances, which only a running event loop can make."""
    # The first turns off aiohttp's own resend after a disconnect. The others are its pool.
    require("aiohttp", (session, "_retry_connection"), (session.connector, "_conns _acquired"))
