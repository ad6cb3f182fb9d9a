"""A FastAPI hello by wrk: bare uvicorn, slowapi, and `onbudget serve` with a rate limit."""

import asyncio
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from functools import partial

from benchmarks.ratios import interleaved, report
from onbudget.lab.processes import Server

UVICORN = ("--factory", "--port", "0", "--no-access-log")


async def per_second(url):
    output = subprocess.check_output(["wrk", "-t1", "-c50", "-d2s", url], text=True)
    if "Non-2xx" in output or "Socket errors" in output:
        raise SystemExit(f"Not every request was answered:\n{output}")
    return float(re.search(r"Requests/sec:\s+(\S+)", output)[1])


async def run():
    with ExitStack() as stack:
        limit = {
            "ONBUDGET_RATE": "1000000",
            "ONBUDGET_STORE_DIR": stack.enter_context(tempfile.TemporaryDirectory()),
        }
        servers = {
            "uvicorn": Server("uvicorn", "benchmarks.hello:fastapi", *UVICORN),
            "onbudget serve": Server(
                "onbudget", "serve", "benchmarks.hello:fastapi", *UVICORN[:3], env=limit
            ),
            "uvicorn and slowapi": Server("uvicorn", "benchmarks.hello:with_slowapi", *UVICORN),
        }
        for server in servers.values():
            stack.enter_context(server)
        contenders = {
            name: partial(per_second, (await server.ready()).url)
            for name, server in servers.items()
        }
        report("A FastAPI hello, 50 connections", "/s", await interleaved(contenders, 11))


def main():
    if not shutil.which("wrk"):
        raise SystemExit("This needs wrk: `apt-get install wrk`, or `brew install wrk`.")
    asyncio.run(run())


if __name__ == "__main__":
    main()
