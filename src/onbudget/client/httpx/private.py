"""The private names of httpx2, httpcore2 and h2 that we use. Without this check, a renamed method
that we override would turn retries and deadlines off silently."""

import ssl

# Not from `httpx2` itself, where a test may have put mocks.
from httpx2 import _client, _content, _multipart
from httpx2._transports import default

from onbudget.private_names import require


def check_httpx2() -> None:
    # A transport of ours would be the public way. But a client that is given a transport ignores
    # its TLS and proxy settings, and a transport cannot run auth or store cookies for a retry.
    methods = "_send_single_request _transport_for_url _init_transport _init_proxy_transport"
    require(
        "httpx2",
        (_client.Client, methods),
        (_client.AsyncClient, methods),
        # Nothing public says whether a body can be sent again, or rewinds it.
        (_content.ByteStream(b""), "_stream"),
        (_content.IteratorByteStream([]), "_stream _is_stream_consumed"),
        (_multipart.MultipartStream({}, {}, b"-"), "fields"),
    )


def check_httpcore2() -> None:
    """httpx2 loads httpcore2 only when it makes a transport, and so do we."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for transport in (default.HTTPTransport(context), default.AsyncHTTPTransport(context)):
        # httpx2 makes these pools itself, so we cannot pass the first three to their constructor.
        require("httpx2", (transport, "_pool"))
        names = "_network_backend _socket_options _retries _connections _requests"
        require("httpcore2", (transport._pool, names))


def check_h2() -> None:
    from h2 import connection, stream

    # h2 has no setting to go on after a GOAWAY, or to fail only one stream for a wrong length.
    methods = (
        (connection.H2Connection, "_receive_goaway_frame"),
        (stream.H2Stream, "_track_content_length"),
    )
    require("h2", *methods)
