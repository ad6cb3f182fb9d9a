"""Which stored responses are dropped to save space. The key stays, and its repeat gets 410.

Large error responses go first, since a caller can make any number of them with invalid requests.
The others go oldest first, since most repeats come soon.
"""

from msgspec.msgpack import encode

from onbudget.middleware.idempotency.stores.protocol import Response

SMALL = 512
"""A response of up to this many bytes is about the size of its key, and is never dropped."""
LARGE = 4096
ERROR_SHARE = 1 / 64
"""The part of `max_store_size` that large error responses may fill."""
BATCH = 16
"""How many are dropped in one step. A request pays for no more clean-up than its size asks for."""


def is_large_error(status: int, size: int) -> bool:
    return status >= 400 and size > LARGE


def dropped(status: int) -> bytes:
    """What is stored in place of a dropped response."""
    # With no header at all, a 500 would read as "the handler raised".
    return encode(Response(status, [(b"onbudget-body", b"dropped")], None))
