"""The load on a dependency that is down for 10 s, and how soon calls succeed after its return.

    python -m benchmarks.outage [--only 503,broken,hang] [--services 1,3]

Every setting is the default. 200 calls a second go to the dependency, or to the first of three
services in a chain, the last of which is the dependency. Three good seconds come first, so that
each retry quota is full. A call that is due in the outage fails on every one of its attempts.
"""

import argparse
import asyncio
import json
import os
import sys
from contextlib import ExitStack

from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

import onbudget
from onbudget.lab import faultserver
from onbudget.lab.load import RawClient, open_loop, steady
from onbudget.lab.processes import Server, allow_many_sockets
from onbudget.planner.scenario import SimulatedAttempt

RATE, BEFORE, DOWN, AFTER = 200, 3, 10, 7
MOST_ATTEMPTS, LONGEST_RECOVERY = 1.1, 6
HEALTHY = SimulatedAttempt(0.01)
FAILURES = {
    "503": SimulatedAttempt(0, status=503),
    "broken": SimulatedAttempt(0, error=True),
    "hang": SimulatedAttempt(600),
}


def relay():
    """A service in the middle of the chain."""
    client = onbudget.AsyncClient(base_url=os.environ["NEXT"])

    async def forward(request):
        headers = {faultserver.HEADER: request.headers[faultserver.HEADER]}
        reply = await client.get("/", headers=headers)
        return Response(status_code=200 if reply.is_success else 502)

    return Starlette(routes=[Route("/", forward)])


async def measure(failure, services):
    down = range(RATE * BEFORE, RATE * (BEFORE + DOWN))
    with ExitStack() as stack:
        last = first = await stack.enter_context(Server(faultserver.__name__)).ready()
        for _ in range(services - 1):
            command = ("onbudget", "serve", "--port=0", "--factory", "benchmarks.outage:relay")
            first = await stack.enter_context(Server(*command, env={"NEXT": first.url})).ready()

        async with onbudget.AsyncClient(base_url=first.url, trust_env=False) as client:

            async def call(number):
                headers = faultserver.headers_for(number, [failure if number in down else HEALTHY])
                return (await client.get("/", headers=headers)).status_code

            await call(-1)
            results = await open_loop(call, steady(RATE, BEFORE + DOWN + AFTER))
        with RawClient(last.port, timeout=10) as raw:
            seen = json.loads((await raw.send("GET", "/")).body)
    last_failure = max(each.due for each in results if each.result != 200)
    attempts = sum(seen.get(str(number), 0) for number in down)
    return attempts / len(down), max(last_failure - BEFORE - DOWN, 0)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default=",".join(FAILURES))
    parser.add_argument("--services", default="1,3")
    options = parser.parse_args(argv)
    allow_many_sockets()
    print(f"{'failure':8}{'services':>9}{'attempts per call':>19}{'last failure':>14}")
    holds = True
    for services in map(int, options.services.split(",")):
        for name in options.only.split(","):
            attempts, recovery = asyncio.run(measure(FAILURES[name], services))
            met = attempts <= MOST_ATTEMPTS and recovery <= LONGEST_RECOVERY
            holds = holds and met
            verdict = "met" if met else "MISSED"
            print(f"{name:8}{services:9}{attempts:19.3f}{recovery:+12.2f} s  {verdict}", flush=True)
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main())
