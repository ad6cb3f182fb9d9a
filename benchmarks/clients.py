"""Requests a second through each adapter, compared with the bare library, in a closed loop.

The first `RAMP` of each round, in which connections are opened, is not counted.
"""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import partial

import aiohttp
import httpx
import httpx2
import requests
import tenacity

import onbudget
from benchmarks.ratios import interleaved, report
from onbudget.client.aiohttp import ClientSession
from onbudget.client.requests import Session
from onbudget.lab.processes import Server, allow_many_sockets

RAMP, SECONDS, ROUNDS = 0.25, 0.5, 5


async def per_second(get, at_once):
    began = time.perf_counter() + RAMP

    async def keep_asking():
        count = 0
        while time.perf_counter() < began + SECONDS:
            await get()
            count += time.perf_counter() > began
        return count

    counts = await asyncio.gather(*(keep_asking() for _ in range(at_once)))
    return sum(counts) / (time.perf_counter() - began)


async def per_second_in_threads(get, at_once):
    began = time.perf_counter() + RAMP

    def keep_asking(_):
        count = 0
        while time.perf_counter() < began + SECONDS:
            get()
            count += time.perf_counter() > began
        return count

    with ThreadPoolExecutor(at_once) as threads:
        return sum(threads.map(keep_asking, range(at_once))) / (time.perf_counter() - began)


async def compare(url, at_once, stack):
    """The bare libraries get pools as large as the load. Ours keep their defaults."""
    size = {"max_connections": at_once, "max_keepalive_connections": at_once}

    async def httpx_get(client):
        return partial((await stack.enter_async_context(client)).get, url)

    async def aiohttp_get(session):
        async def get():
            async with session.get(url) as response:
                await response.read()

        await stack.enter_async_context(session)
        return get

    def blocking_get(client):
        return partial(stack.enter_context(client).get, url)

    retried = tenacity.retry(stop=tenacity.stop_after_attempt(3))
    plain = requests.Session()
    plain.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=at_once))
    old = await stack.enter_async_context(
        httpx.AsyncClient(limits=httpx.Limits(**size), timeout=60)
    )
    unlimited = aiohttp.TCPConnector(limit=0)
    groups = [
        (per_second, {
            "httpx2.AsyncClient": await httpx_get(httpx2.AsyncClient(limits=httpx2.Limits(**size))),
            "onbudget.AsyncClient": await httpx_get(onbudget.AsyncClient()),
            "httpx with tenacity": partial(retried(old.get), url),
        }),
        (per_second, {
            "aiohttp": await aiohttp_get(aiohttp.ClientSession(connector=unlimited)),
            "onbudget on aiohttp": await aiohttp_get(ClientSession()),
        }),
        (per_second_in_threads, {
            "httpx2.Client": blocking_get(httpx2.Client(limits=httpx2.Limits(**size))),
            "onbudget.Client": blocking_get(onbudget.Client()),
        }),
        (per_second_in_threads, {
            "requests": blocking_get(plain),
            "onbudget on requests": blocking_get(Session()),
        }),
    ]  # fmt: skip
    for measure, gets in groups:
        contenders = {name: partial(measure, get, at_once) for name, get in gets.items()}
        report(f"{at_once} at once", "/s", await interleaved(contenders, ROUNDS))


async def run():
    options = ("--port", "0", "--no-access-log", "--timeout-keep-alive", "300")
    with Server("uvicorn", "benchmarks.hello:raw", *options) as server:
        await server.ready()
        for at_once in (1, 50, 200):
            async with AsyncExitStack() as stack:
                await compare(server.url, at_once, stack)


def main():
    allow_many_sockets()
    asyncio.run(run())


if __name__ == "__main__":
    main()
