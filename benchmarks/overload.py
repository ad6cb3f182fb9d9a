"""Goodput under overload, with default settings and callers that give up at 800 ms.

    python -m benchmarks.overload [--times 3] [--plain] [--only cpu,pool] [--method POST]

Each row uses a new server. Capacity is measured first, in a closed loop against plain uvicorn.
Then come Poisson arrivals: 2 s at 70% of capacity, 6 s of overload, and 3 s at 70% again.
"""

import argparse
import asyncio
import random
import time
from collections import Counter

from onbudget.lab.load import RawClient, open_loop, percentile, poisson
from onbudget.lab.processes import Server, allow_many_sockets

APP = "benchmarks.overload_app:app"
GIVE_UP, BEFORE, DURING, AFTER = 0.8, 2, 6, 3
CALLERS_TO_FILL = {"cpu": 8, "cpu-later": 16, "threads": 60, "pool": 20}


def start(plain):
    command = ("uvicorn", "--no-access-log") if plain else ("onbudget", "serve")
    return Server(*command, APP, "--port", "0")


async def capacity(limit):
    with start(plain=True) as server, RawClient((await server.ready()).port, timeout=9) as client:
        begin, ends = time.monotonic(), []

        async def keep_sending():
            while time.monotonic() < begin + 2.5:
                await client.send("GET", f"/{limit}")
                ends.append(time.monotonic() - begin)

        await asyncio.gather(*(keep_sending() for _ in range(CALLERS_TO_FILL[limit])))
    return sum(0.5 <= end < 2.5 for end in ends) / 2


def arrivals(rate, times):
    rng, start = random.Random(1), 0
    for share, seconds in ((0.7, BEFORE), (times, DURING), (0.7, AFTER)):
        yield from (start + due for due in poisson(share * rate, seconds, rng))
        start += seconds


async def row(limit, rate, keep_alive, options):
    with start(options.plain) as server:
        port = (await server.ready()).port
        with RawClient(port, timeout=GIVE_UP, keep_alive=keep_alive) as client:

            async def status(path, method="GET"):
                return (await client.send(method, path)).status

            await status(f"/{limit}")
            results, others = await asyncio.gather(
                open_loop(
                    lambda _: status(f"/{limit}", options.method), arrivals(rate, options.times)
                ),
                open_loop(
                    lambda _: status("/other"), (BEFORE + n / 20 for n in range(20 * DURING))
                ),
            )
    end = BEFORE + DURING
    # Counted by when they were answered, so that answers after the overload do not count.
    good = [o for o in results if o.result == 200 and o.seconds <= GIVE_UP]
    in_time = [o.seconds for o in good if BEFORE <= o.due + o.seconds < end]
    shed = [o.due for o in results if o.result == 503]
    ends = Counter(type(o.result).__name__ for o in results)
    print(
        f"{limit:10}{'kept alive' if keep_alive else 'new':12}{rate:8.0f}"
        f"{len(in_time) / DURING / rate:9.0%}{percentile(in_time or [0], 99) * 1000:8.0f}"
        f"{ends['TimeoutError']:9}{sum(due < BEFORE for due in shed):13}"
        f"{max(max(shed, default=0) - end, 0):15.2f}"
        f"{sum(o.result == 200 for o in others) / len(others):13.0%}",
        flush=True,
    )


async def run(options):
    server = "plain uvicorn" if options.plain else "onbudget serve"
    print(f"{server}, {options.method}, {options.times:g} times capacity")
    print(
        "limit     connections capacity  in time  p99 ms  gave up  shed at 70%  shed after, s"
        "  other route"
    )
    for limit in options.only.split(","):
        rate = await capacity(limit)
        for keep_alive in (True, False):
            await row(limit, rate, keep_alive, options)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=float, default=3)
    parser.add_argument("--plain", action="store_true")
    parser.add_argument("--only", default="cpu,threads,pool")
    parser.add_argument("--method", default="GET")
    allow_many_sockets()
    asyncio.run(run(parser.parse_args(arguments)))


if __name__ == "__main__":
    main()
