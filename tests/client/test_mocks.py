"""The tools that users test with reach our clients, so that no test makes a real call."""

import subprocess
import sys
from unittest import mock

import httpx2
import pytest
import vcr

from onbudget import AsyncClient, Client, Policy
from onbudget.client.requests import Session
from tests.peer import reply

MOCKED = httpx2.Response(200, text="mock")


@pytest.mark.parametrize("name", ["get", "request", "send"])
async def test_a_patch_of_httpx2s_method_applies_while_it_lasts(peer, name):
    url, client, async_client = peer().url, Client(), AsyncClient()
    with (
        mock.patch(f"httpx2.Client.{name}", return_value=MOCKED),
        mock.patch(f"httpx2.AsyncClient.{name}", return_value=MOCKED),
    ):
        assert client.get(url, policy=Policy()) is await async_client.get(url) is MOCKED
    assert client.get(url).text == (await async_client.get(url)).text == "ok"


def test_a_patch_that_was_on_at_import_does_not_stay(peer):
    script = """
import asyncio, sys, aiohttp, httpx2, requests, urllib3.connection, onbudget
from contextlib import ExitStack
from unittest import mock
with ExitStack() as stack:
    for name in ("httpx2.Client.get", "httpx2.AsyncClient.get", "httpx2.Client",
                 "httpx2.AsyncClient", "requests.Session", "aiohttp.ClientSession",
                 "urllib3.connection.HTTPConnection"):
        stack.enter_context(mock.patch(name))
    from onbudget import AsyncClient, Client
    from onbudget.client.aiohttp import ClientSession
    from onbudget.client.requests import Session
async def main(url):
    async with ClientSession() as session:
        print(await (await session.get(url)).text(), (await AsyncClient().get(url)).text)
    print(Client().get(url).text, Session().get(url).text)
asyncio.run(main(sys.argv[1]))
"""
    assert subprocess.check_output([sys.executable, "-c", script, peer().url]) == b"ok ok\n" * 2


@pytest.mark.parametrize("used_before", [True, False])
async def test_vcr_records_and_replays_a_client_that_is_kept(connect, peer, tmp_path, used_before):
    server, client = peer(reply(body=b"recorded")), connect()
    cassette = str(tmp_path / "cassette.yaml")
    if used_before:
        await client("GET", server.url)
    with vcr.use_cassette(cassette):
        await client("GET", server.url)
    server.steps = [reply(body=b"live")]
    with vcr.use_cassette(cassette, record_mode="none"):
        assert (await client("GET", server.url)).body == b"recorded"
    assert len(server.seen) == 1 + used_before
    assert (await client("GET", server.url)).body == b"live"


def test_a_cassette_replays_the_retries_that_it_recorded(peer, tmp_path):
    server = peer(reply(503), reply())
    for make in (Client, Session):
        server.seen.clear()
        for _ in range(2):
            with vcr.use_cassette(str(tmp_path / make.__name__)):
                assert make(policy=Policy(backoff=0)).get(server.url).text == "ok"
        assert len(server.seen) == 2
