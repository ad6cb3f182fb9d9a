import ssl
import urllib.request
from itertools import count

import aiohttp
import httpx
import httpx2
import requests
import urllib3

from tests.integrations.case import SLOW, Case
from tests.integrations.web_server import WebServer

_words = map(str, count())
_NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's roots is slow.


class Web(Case):
    """`fetch` returns a body. `start` returns after the headers, with a function that reads it."""

    has_pool = True
    tls = None

    def server(self, request):
        self.web = WebServer()
        request.addfinalizer(self.web.close)
        return self.web.port

    def open(self, port, *, timeout=None, pool_size=None):
        self.url = f"http://127.0.0.1:{port}"
        self.make(timeout, pool_size, self.tls.client if self.tls else _NO_TRUST)

    def fetch(self, url, body=None):
        return self.start(url, body)()

    def quick(self):
        word = next(_words)
        assert self.fetch(f"{self.url}/echo/{word}") == word.encode()

    def slow(self, seconds=SLOW):
        self.fetch(f"{self.url}/wait/{seconds}")

    def still_running(self):
        return bool(self.web.waiting)

    def close(self):
        self.client.close()


class AsyncWeb(Web):
    async def open(self, port, **options):
        super().open(port, **options)

    async def fetch(self, url, body=None):
        return await (await self.start(url, body))()

    async def quick(self):
        word = next(_words)
        assert await self.fetch(f"{self.url}/echo/{word}") == word.encode()

    async def slow(self, seconds=SLOW):
        await self.fetch(f"{self.url}/wait/{seconds}")


def _method(body):
    return "PUT" if body else "GET"


class Urllib(Web):
    library, has_pool = "urllib.request", False

    def make(self, timeout, pool_size, context):
        self.timeout = timeout
        self.client = urllib.request.build_opener(urllib.request.HTTPSHandler(context=context))

    def start(self, url, body=None):
        return self.client.open(url, body, self.timeout).read


class Urllib3(Web):
    library, error = "urllib3", urllib3.exceptions.TimeoutError

    def make(self, timeout, pool_size, context):
        self.client = urllib3.PoolManager(
            timeout=timeout, maxsize=pool_size or 5, block=True, ssl_context=context, retries=1
        )

    def start(self, url, body=None):
        return self.client.request(_method(body), url, body=body, preload_content=False).read

    def close(self):
        self.client.clear()


class Requests(Web):
    library, error = "requests", requests.Timeout

    def make(self, timeout, pool_size, context):
        self.client = requests.Session()
        self.options = {"timeout": timeout, "verify": self.tls.file if self.tls else True}
        if pool_size:
            adapter = requests.adapters.HTTPAdapter(pool_maxsize=pool_size, pool_block=True)
            self.client.mount("http://", adapter)

    def start(self, url, body=None):
        response = self.client.request(_method(body), url, data=body, stream=True, **self.options)
        return lambda: response.content


class Httpx(Web):
    library, module, error, client_class = "httpx", httpx, httpx.TimeoutException, "Client"

    def make(self, timeout, pool_size, context):
        limits = self.module.Limits(max_connections=pool_size)
        client_class = getattr(self.module, self.client_class)
        self.client = client_class(timeout=timeout, limits=limits, verify=context)

    def start(self, url, body=None):
        request = self.client.build_request(_method(body), url, content=body)
        return self.client.send(request, stream=True).read


class Httpx2(Httpx):
    library, module, error = "httpx2", httpx2, httpx2.TimeoutException


class AsyncHttpx(AsyncWeb, Httpx):
    client_class = "AsyncClient"

    async def start(self, url, body=None):
        request = self.client.build_request(_method(body), url, content=body)
        return (await self.client.send(request, stream=True)).aread

    async def close(self):
        await self.client.aclose()


class AsyncHttpx2(AsyncHttpx, Httpx2):
    pass


class Aiohttp(AsyncWeb):
    library, error = "aiohttp", aiohttp.ServerTimeoutError

    def make(self, timeout, pool_size, context):
        connector = aiohttp.TCPConnector(limit=pool_size or 0, ssl=context)
        timeout = aiohttp.ClientTimeout(total=timeout)
        self.client = aiohttp.ClientSession(connector=connector, timeout=timeout)

    async def start(self, url, body=None):
        return (await self.client.request(_method(body), url, data=body)).read

    async def close(self):
        await self.client.close()


CASES = [Urllib, Urllib3, Requests, Httpx, Httpx2, AsyncHttpx, AsyncHttpx2, Aiohttp]
