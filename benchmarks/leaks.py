"""Memory, tasks and open files over a million calls with faults and cancellations.

    python -m benchmarks.leaks [--calls 1000000]

The calls go through `AsyncClient`, on real sockets, to a server in another process. One attempt
in twenty stalls, breaks or gets a 503. One call in ten is hedged, and one in twenty is cancelled.
"""

import argparse
import asyncio
import gc
import os
import random
import resource
import sys
from collections import Counter

import httpx2

import onbudget
from onbudget.lab.processes import Server

AT_ONCE, STAGES = 50, 10
LADDER = [0.1, 0.1, 0.1]


async def faulty(scope, receive, send):
    if scope["type"] != "http":
        return
    draw = random.random() * 60
    if draw < 1:
        await asyncio.sleep(0.2)
    headers = [(b"content-length", b"9" if 1 <= draw < 2 else b"2")]
    await send(
        {"type": "http.response.start", "status": 503 if 2 <= draw < 3 else 200, "headers": headers}
    )
    await send({"type": "http.response.body", "body": b"ok", "more_body": 1 <= draw < 2})


async def keep_calling(client, count, draw, ends):
    hedged = onbudget.Policy(timeouts=LADDER, backoff=0.001, hedge=True)
    for _ in range(count):
        try:
            async with asyncio.timeout(draw.random() * 0.02 if draw.random() < 0.05 else None):
                response = await client.get("/", policy=hedged if draw.random() < 0.1 else None)
            ends[response.status_code] += 1
        except (TimeoutError, httpx2.TransportError) as error:
            ends[type(error).__name__] += 1


async def run(calls):
    draw, ends = random.Random(1), Counter()
    command = ("onbudget", "serve", "benchmarks.leaks:faulty", "--port", "0")
    with Server(*command, env={"ONBUDGET_SHEDDING": "false"}) as server:
        policy = onbudget.Policy(timeouts=LADDER, backoff=0.001)
        async with onbudget.AsyncClient(
            base_url=(await server.ready()).url, policy=policy
        ) as client:
            print("\n    calls  peak MB   objects  tasks  open files")
            for _ in range(STAGES):
                each = calls // STAGES // AT_ONCE
                await asyncio.gather(
                    *(keep_calling(client, each, draw, ends) for _ in range(AT_ONCE))
                )
                await asyncio.sleep(0.3)
                gc.collect()
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                print(
                    f"{ends.total():9}{peak / (2**20 if sys.platform == 'darwin' else 2**10):9.1f}"
                    f"{len(gc.get_objects()):10}{len(asyncio.all_tasks()):7}"
                    f"{len(os.listdir('/dev/fd')):12}",
                    flush=True,
                )
    print(dict(ends))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1_000_000)
    asyncio.run(run(parser.parse_args(arguments).calls))


if __name__ == "__main__":
    main()
