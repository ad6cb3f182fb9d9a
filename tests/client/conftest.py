"""Every client behind one interface, so that one suite runs against them all."""

import asyncio
import ssl
from types import SimpleNamespace

import aiohttp
import httpx2
import pytest
import requests
import trustme

import onbudget
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session


def _answer(status, body):
    return SimpleNamespace(status=status, body=body)


class AsyncHttpx:
    timeout_error, broken_error = httpx2.TimeoutException, httpx2.TransportError

    def __init__(self, trust=None, **options):
        options["verify"] = trust.client if trust else True
        self.client = onbudget.AsyncClient(follow_redirects=True, **options)

    async def __call__(self, method, url, body=None, **options):
        response = await self.client.request(method, url, content=body, **options)
        return _answer(response.status_code, response.content)

    async def stream(self, url):
        async with self.client.stream("GET", url) as response:
            return await response.aread()

    async def close(self):
        await self.client.aclose()


class SyncHttpx(AsyncHttpx):
    def __init__(self, trust=None, **options):
        options["verify"] = trust.client if trust else True
        self.client = onbudget.Client(follow_redirects=True, **options)

    async def __call__(self, method, url, body=None, **options):
        response = await asyncio.to_thread(
            self.client.request, method, url, content=body, **options
        )
        return _answer(response.status_code, response.content)

    async def stream(self, url):
        with self.client.stream("GET", url) as response:
            return response.read()

    async def close(self):
        self.client.close()


class Aiohttp:
    timeout_error, broken_error = aiohttp.ServerTimeoutError, aiohttp.ClientError

    def __init__(self, trust=None, **options):
        self.client = ClientSession(**options)
        self._ssl = trust.client if trust else True

    async def __call__(self, method, url, body=None, **options):
        options["ssl"] = self._ssl
        async with self.client.request(method, url, data=body, **options) as response:
            return _answer(response.status, await response.content.read())

    async def stream(self, url):
        async with self.client.get(url, stream=True) as response:
            return await response.read()

    async def close(self):
        await self.client.close()


class Requests:
    timeout_error, broken_error = requests.Timeout, requests.RequestException

    def __init__(self, trust=None, **options):
        self.client = Session(**options)
        self._verify = trust.file if trust else True

    async def __call__(self, method, url, body=None, **options):
        options["verify"] = self._verify
        response = await asyncio.to_thread(self.client.request, method, url, data=body, **options)
        return _answer(response.status_code, response.content)

    async def stream(self, url):
        return self.client.get(url, stream=True).content

    async def close(self):
        self.client.close()


@pytest.fixture(params=[AsyncHttpx, SyncHttpx, Aiohttp, Requests])
async def connect(request):
    """`connect(**policy)` makes a client. Backoff is short, since the clock is real."""
    made = []

    def make(pool=None, trust=None, hooks=None, **policy):
        policy = onbudget.Policy(**{"backoff": 0.001} | policy)
        made.append(request.param(policy=policy, pool=pool, trust=trust, **hooks or {}))
        return made[-1]

    make.kind = request.param
    make.is_async = request.param in (AsyncHttpx, Aiohttp)
    yield make
    for client in made:
        await client.close()


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    authority = trustme.CA()
    server, client = (
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
    )
    certificate = authority.issue_cert("127.0.0.1", "localhost")
    certificate.configure_cert(server)
    authority.configure_trust(client)
    authority.cert_pem.write_to_path(file := str(tmp_path_factory.mktemp("tls") / "ca.pem"))
    return SimpleNamespace(server=server, client=client, file=file, cert=certificate)


@pytest.fixture(params=["async", "sync"])
async def fetch(request):
    """One request through a client of its own, made with `client` as its options."""

    async def fetch(method, url, client=None, **options):
        client = {"policy": onbudget.Policy(backoff=0.001)} | (client or {})
        if request.param == "async":
            async with onbudget.AsyncClient(**client) as session:
                return await session.request(method, url, **options)
        with onbudget.Client(**client) as session:
            return session.request(method, url, **options)

    return fetch
