"""If a library drops a private name that we rely on, the adapter refuses to load."""

import runpy
from importlib.util import find_spec

import aiohttp
import h2.connection
import httpcore2
import httpx2
import pytest
import urllib3

from onbudget.client.aiohttp import ClientSession


def without_attribute(monkeypatch, kind, name):
    original = kind.__init__

    def init(self, *args, **options):
        original(self, *args, **options)
        delattr(self, name)

    monkeypatch.setattr(kind, "__init__", init)


@pytest.mark.parametrize(
    ("module", "kind", "name"),
    [
        ("httpx.clients", httpx2.Client, "_send_single_request"),
        ("httpx.clients", httpx2.AsyncClient, "_init_transport"),
        ("httpx.clients", httpx2.ByteStream, "_stream"),
        ("httpx.pools", httpcore2.AsyncConnectionPool, "_network_backend"),
        ("httpx.http2.session", h2.connection.H2Connection, "_receive_goaway_frame"),
        ("aiohttp.session", aiohttp.BaseConnector, "_wait_for_available_connection"),
        ("requests.pools", urllib3.HTTPConnectionPool, "_put_conn"),
        ("requests.pools", urllib3.connection.HTTPConnection, "_new_conn"),
    ],
)
def test_a_missing_name_is_a_clear_error(monkeypatch, module, kind, name):
    if name in vars(kind):
        monkeypatch.delattr(kind, name)
    else:
        without_attribute(monkeypatch, kind, name)
    with pytest.raises(ImportError, match=rf"does not work with \w+ \d.*has no \w+\.{name}\."):
        runpy.run_path(find_spec(f"onbudget.client.{module}").origin)


async def test_aiohttps_instance_attributes_are_checked_with_each_session(monkeypatch):
    without_attribute(monkeypatch, aiohttp.ClientSession, "_retry_connection")
    async with aiohttp.TCPConnector() as connector:
        with pytest.raises(ImportError, match="_retry_connection"):
            ClientSession(connector=connector)
