"""What limits and keys cost, and how exact a limit is across workers and machines.

    python -m benchmarks.stores [--only checks,writes,accuracy,hang]

Exits 1 if a check on the embedded store costs 10 µs, a keyed write adds 3 ms, a million keys add
a quarter more than a thousand, or a limit is off by 5%.
"""

import argparse
import asyncio
import math
import os
import sqlite3
import statistics
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path

from onbudget import Middleware
from onbudget.lab.load import RawClient, open_loop, percentile, steady
from onbudget.lab.processes import Server, run_interruptibly
from onbudget.middleware.idempotency.stores.sqlite_keys import FILE
from onbudget.middleware.ratelimit.shared_buckets import Bucket, shared_buckets
from tests.middleware.calls import call
from tests.middleware.redis_server import RedisServer

RATE, BURST, SECONDS = 200, 400, 5


async def app(scope, receive, send):
    if scope["type"] == "http":
        headers = [(b"x-worker", b"%d" % os.getpid()), (b"content-length", b"200")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"x" * 200})


async def timed(guard, **request):
    began = time.perf_counter()
    answer = await call(guard, **request)
    assert answer.status == 200, answer
    return time.perf_counter() - began


async def interleaved(rounds, **requests):
    """The times of each kind of request, interleaved so that all see the same conditions."""
    times = {kind: [] for kind in requests}
    for _ in range(rounds):
        for kind, request in requests.items():
            times[kind].append(await request())
    return times


def report_added(times, unit, scale):
    """Print and return what each kind adds to the "plain" kind's median."""
    plain = statistics.median(times.pop("plain"))
    added = {kind: statistics.median(values) - plain for kind, values in times.items()}
    for kind, values in times.items():
        tail = (percentile(values, 99) - plain) * scale
        print(f"  {kind:36}{added[kind] * scale:8.2f} {unit}   p99 {tail:8.2f} {unit}")
    return added


async def checks(folder, redis):
    print("One check of the shared table, best of five runs of 50,000")
    table, bucket = shared_buckets(folder, time.monotonic), Bucket.of("all", 1e9, 10**9)
    best = math.inf
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(50_000):
            table.take([bucket])
        best = min(best, (time.perf_counter() - began) / 50_000)
    table.close()
    print(f"  {'one bucket':36}{best * 1e6:8.2f} µs")

    print("What a limit adds to a request through the middleware, median")
    for rounds, kinds in [
        (
            20_000,
            {"rate": {"rate": 1e9}, "rate and caller_rate": {"rate": 1e9, "caller_rate": 1e9}},
        ),
        (3000, {"rate, on Redis": {"rate": 1e9, "store": redis.url}}),
    ]:
        common = {"name": "checks", "store_dir": str(folder), "shedding": False}
        guards = {k: Middleware(app, **common | o) for k, o in ({"plain": {}} | kinds).items()}
        times = await interleaved(rounds, **{k: lambda g=g: timed(g) for k, g in guards.items()})
        best = max(best, report_added(times, "µs", 1e6).get("rate", 0))
        for guard in guards.values():
            await guard.aclose()
    return best < 10e-6


def fill(file, keys):
    """Copy the store's one real record under random keys."""
    with closing(sqlite3.connect(file)) as db, db:
        db.execute("PRAGMA cache_size = -200000")
        db.execute(
            """WITH RECURSIVE n(i) AS (SELECT 2 UNION ALL SELECT i + 1 FROM n WHERE i < ?)
            INSERT INTO records SELECT ':' || lower(hex(randomblob(16))), token, holder,
            fingerprint, expires, claim, response FROM (SELECT * FROM records LIMIT 1), n""",
            (keys,),
        )


async def writes(folder, redis):
    print("What a new key adds to a write, median of 1,000")
    common = {"store_dir": str(folder), "shedding": False}
    guards = {"Redis": Middleware(app, name="writes", store=redis.url, **common)}
    for keys in (1000, 1_000_000):
        guard = guards[f"embedded, {keys:,} keys"] = Middleware(app, name=str(keys), **common)
        await timed(guard, key="first")
        await guard.aclose()
        fill(folder / str(keys) / FILE, keys)
    plain = Middleware(app, **common)
    times = await interleaved(
        1000,
        plain=lambda: timed(plain),
        **{kind: lambda g=g: timed(g, key=uuid.uuid4().hex) for kind, g in guards.items()},
    )
    _, few, many = report_added(times, "ms", 1e3).values()
    for guard in guards.values():
        await guard.aclose()
    print(f"  A million keys take {(folder / '1000000' / FILE).stat().st_size / 1e6:.0f} MB.")
    return max(few, many) < 3e-3 and many < 1.25 * few


async def admitted(folder, instances, workers, store):
    with ExitStack() as stack:
        env = {"ONBUDGET_STORE": store, "ONBUDGET_NAME": f"accuracy-{instances}-{workers}"}
        env |= {"ONBUDGET_RATE": str(RATE), "ONBUDGET_BURST": str(BURST)}
        env["PYTHONPATH"] = str(Path(__file__).parent.parent)
        command = ("onbudget", "serve", "benchmarks.stores:app", "--port=0", f"--workers={workers}")
        # A folder each, so that the instances share nothing but Redis.
        servers = [
            stack.enter_context(Server(*command, env=env | {"ONBUDGET_STORE_DIR": f"{folder}/{n}"}))
            for n in range(instances)
        ]
        ports = [(await server.ready()).port for server in servers]
        # A new connection each time, so that every worker gets some.
        callers = [RawClient(port, timeout=5, keep_alive=False) for port in ports]
        await asyncio.sleep(workers / 2)
        outcomes = await open_loop(
            lambda n: callers[n % instances].send("GET", "/"), steady(3 * RATE, SECONDS)
        )
        for server in servers:
            server.terminate()
            await server.ended()
    served = [o.result.headers[b"x-worker"] for o in outcomes if o.result.status == 200]
    return len(served), len(set(served))


async def accuracy(folder, redis):
    expected, passed = RATE * SECONDS + BURST, True
    print(f"Admitted of {3 * RATE} a second for {SECONDS} s; rate x time + burst is {expected}")
    for title, *layout in [
        ("1 worker", 1, 1, "embedded"),
        ("2 workers", 1, 2, "embedded"),
        ("4 workers", 1, 4, "embedded"),
        ("2 instances of 2 workers, Redis", 2, 2, redis.url),
    ]:
        count, workers = await admitted(folder, *layout)
        print(f"  {title:36}{count:8} {count / expected - 1:+.1%}, by {workers} workers")
        passed &= abs(count / expected - 1) <= 0.05
    return passed


async def hang(folder, redis):
    print("A limited request while Redis hangs for 3 s, at 200 a second")
    guard = Middleware(app, name="hang", store=redis.url, store_dir=str(folder), rate=1e6)
    await timed(guard)
    with redis.paused():
        outcomes = await open_loop(lambda _: timed(guard), steady(200, 3))
    await guard.aclose()
    times = [outcome.result * 1000 for outcome in outcomes]
    print(
        f"  median {statistics.median(times):.2f} ms, longest {max(times):.1f} ms, "
        f"{sum(took > 1 for took in times)} of {len(times)} over 1 ms"
    )
    return True


async def run(parts):
    with tempfile.TemporaryDirectory() as folder, RedisServer(folder) as redis:
        return [await part(Path(folder), redis) for part in parts]


def main():
    parts = {part.__name__: part for part in (checks, writes, accuracy, hang)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(parts))
    if not all(run_interruptibly(run([parts[p] for p in parser.parse_args().only.split(",")]))):
        sys.exit("A figure is outside its limit.")


if __name__ == "__main__":
    main()
