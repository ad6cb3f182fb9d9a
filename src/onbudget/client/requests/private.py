"""The private names of urllib3 that we use. Without this check, a renamed method that we override
would turn deadlines off silently."""

import requests.adapters
import urllib3.connection
import urllib3.connectionpool

from onbudget.private_names import require


def check() -> None:
    # It is public, but older versions never call it.
    require("requests", (requests.adapters.HTTPAdapter, "get_connection_with_tls_context"))
    require(
        "urllib3",
        # Nothing public lets us put our connections in a pool, or keep one of them unused.
        (urllib3.connectionpool.HTTPConnectionPool, "ConnectionCls _get_conn _put_conn _new_conn"),
        # Nor can we otherwise limit a name look-up, or choose among the name's addresses.
        (urllib3.connection.HTTPConnection("localhost"), "_new_conn _dns_host is_connected"),
    )
