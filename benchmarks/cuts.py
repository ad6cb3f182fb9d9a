"""Cut PostgreSQL statements: how soon everything is free, whether anything leaks, and the cost.

python -m benchmarks.cuts [CUTS]
"""

import asyncio
import gc
import os
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import asyncpg
import psycopg
import psycopg2

import onbudget
from onbudget import DeadlineExceeded, deadline
from onbudget.integrations.postgres_cancel import CANCEL_TIMEOUT
from tests.integrations.postgres import dsn, start_pgbouncer, start_postgres
from tests.integrations.proxy import Proxy

WORKERS = 8
SAMPLES = 100


class Psycopg:
    """The methods of a sync driver never suspend, so `together` runs them in threads."""

    name, is_async = "psycopg", False

    async def open(self, url):
        self.connection = psycopg.connect(url, autocommit=True, prepare_threshold=None)
        return self

    async def run(self, sql):
        self.connection.cursor().execute(sql)

    async def close(self):
        self.connection.close()

    def closed(self):
        return self.connection.closed


class Psycopg2(Psycopg):
    name = "psycopg2"

    async def open(self, url):
        self.connection = psycopg2.connect(url)
        self.connection.autocommit = True
        return self


class AsyncPsycopg(Psycopg):
    name, is_async = "psycopg async", True

    async def open(self, url):
        connect = psycopg.AsyncConnection.connect
        self.connection = await connect(url, autocommit=True, prepare_threshold=None)
        return self

    async def run(self, sql):
        await self.connection.execute(sql)

    async def close(self):
        await self.connection.close()


class Asyncpg(AsyncPsycopg):
    name = "asyncpg"

    async def open(self, url):
        self.connection = await asyncpg.connect(url)
        return self

    def closed(self):
        return self.connection.is_closed()


DRIVERS = Psycopg, AsyncPsycopg, Psycopg2, Asyncpg


async def together(driver, work):
    if driver.is_async:
        await asyncio.gather(*(work() for _ in range(WORKERS)))
    else:
        with ThreadPoolExecutor(WORKERS) as threads:
            list(threads.map(lambda _: asyncio.run(work()), range(WORKERS)))


def percentiles(seconds):
    ranks = statistics.quantiles(seconds, n=100, method="inclusive")
    return f"{ranks[49] * 1000:.1f} / {ranks[98] * 1000:.1f}"


async def cut(client, sql):
    """Returns the deadline on the wall clock, which the server shares."""
    ends = time.time() + 0.01
    with suppress(DeadlineExceeded), deadline(0.01):
        await client.run(sql)
    return ends


async def delays(driver, postgres):
    free, stopped, free_if_silent = [], [], []
    state = "SELECT extract(epoch FROM state_change)::float FROM pg_stat_activity"
    state += " WHERE state = 'idle' AND query = %s"
    client = await driver().open(postgres.dsn)
    for number in range(SAMPLES):
        ends = await cut(client, sql := f"SELECT pg_sleep(20), {number}")
        free.append(time.time() - ends)
        rows = postgres.query(state, sql)
        stopped.append(rows[0][0] - ends if rows else float("inf"))
        if client.closed():
            await client.open(postgres.dsn)
    await client.close()
    proxy = Proxy(postgres.port)
    for _ in range(SAMPLES):
        proxy.silent = False
        await client.open(dsn(proxy.port))
        proxy.silent = True
        ends = await cut(client, "SELECT 1")
        free_if_silent.append(time.time() - ends)
        await client.close()
    proxy.close()
    return map(percentiles, (free, stopped, free_if_silent))


class CountingProxy(Proxy):
    answers = 0

    def _forward(self, source, target):
        with suppress(OSError):
            self.answers += source.getpeername() == self._target
        return super()._forward(source, target)


async def cost(driver, postgres):
    """The two kinds of run take turns, so that a change in the machine's load hits both."""

    async def timed(count):
        began = time.thread_time()
        for _ in range(count):
            await client.run("SELECT 1")
        return (time.thread_time() - began) / count

    async def app(scope, receive, send):
        added.append(await timed(200) - plain)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    added, request = [], {"type": "http", "method": "GET", "path": "/", "headers": []}
    middleware = onbudget.Middleware(app, budget=60)
    for _ in range(40):
        client = await driver().open(postgres.dsn)
        await timed(20)
        plain = await timed(200)
        await client.close()
        with instrument():
            await client.open(postgres.dsn)
            await timed(20)
            await middleware(dict(request), asyncio.Queue().get, asyncio.Queue().put)
            await client.close()
    proxy = CountingProxy(postgres.port)
    with instrument():
        await client.open(dsn(proxy.port))
        before = proxy.answers
        with deadline(60):
            await timed(100)
        round_trips = (proxy.answers - before) / 100
        await client.close()
    proxy.close()
    return f"{statistics.median(added) * 1e6:.1f}", f"{round_trips:.2f}"


async def race(driver, server, cuts):
    """One statement in four races its cancel request. Each is followed by one with no deadline."""
    counts, lock = Counter(), threading.Lock()

    def count(name):
        with lock:
            counts[name] += 1

    async def work():
        client = await driver().open(server.dsn)
        while counts["cut"] < cuts:
            seconds = random.uniform(0.004, 0.012) if random.random() < 0.25 else 1
            try:
                with deadline(0.003):
                    await client.run(f"SELECT pg_sleep({seconds:.4f})")
                count("in time")
            except DeadlineExceeded as error:
                count("cut" if "during" in str(error) else "refused")
            except Exception:
                count("wrong")
            if client.closed():
                count("closed")
                await client.open(server.dsn)
            try:
                await client.run("SELECT pg_sleep(0.001)")
            except Exception:
                count("wrong")
        await client.close()

    await together(driver, work)
    return counts


def resources(postgres):
    time.sleep(CANCEL_TIMEOUT + 0.2)
    gc.collect()
    sessions = "SELECT 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    threads = [each for each in threading.enumerate() if each.name != "onbudget-watchdog"]
    return len(threads), len(os.listdir("/dev/fd")), len(postgres.query(sessions))


def instrument():
    return onbudget.instrument("psycopg", "psycopg2", "asyncpg")


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


async def main(cuts):
    with start_postgres() as postgres:
        heading("Driver", "Added µs of CPU", "Round trips for a statement")
        for driver in DRIVERS:
            row(driver.name, *await cost(driver, postgres))
        instrument()
        await cut(client := await Psycopg().open(postgres.dsn), "SELECT pg_sleep(1)")
        await client.close()  # That cut has started the one thread that sends cancel requests.
        before = resources(postgres)
        heading("ms late, p50 / p99", "Free", "Database stopped", "Free, silent server")
        for driver in DRIVERS:
            row(driver.name, *await delays(driver, postgres))
        heading("Driver", "Route", "Cuts", "Won the race", "Closed", "Wrong errors", "Seconds")
        wrong = 0
        with start_pgbouncer(postgres, pool_size=2 * WORKERS) as pgbouncer:
            for driver in DRIVERS:
                for route, server in (("direct", postgres), ("PgBouncer", pgbouncer)):
                    began = time.monotonic()
                    counts = await race(driver, server, cuts / len(DRIVERS) / 2)
                    figures = [counts[name] for name in ("cut", "in time", "closed", "wrong")]
                    row(driver.name, route, *figures, round(time.monotonic() - began))
                    wrong += counts["wrong"]
        await asyncio.sleep(0.1)
        after = resources(postgres)
        heading("", "Threads", "File descriptors", "Database sessions")
        row("Before", *before)
        row("After", *after)
    return bool(wrong) or after != before


if __name__ == "__main__":
    sys.exit(asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
