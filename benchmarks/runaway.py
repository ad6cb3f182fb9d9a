"""How many healthy requests succeed while some queries run away, with `instrument` on and off.

    python -m benchmarks.runaway [--seconds 10] [--drivers psycopg,psycopg2,asyncpg]

FastAPI, SQLAlchemy and PostgreSQL under `onbudget serve`, with a pool of 5 and a 300 ms budget.
Requests arrive at random, 100 a second. A healthy query takes 3 ms, and one in 20 takes 10 s.
It exits with 1 unless 99% of the healthy requests succeed with `instrument` on.
"""

import argparse
import asyncio
import random
import sys

from onbudget.lab.load import RawClient, open_loop, percentile, poisson
from onbudget.lab.processes import Server
from tests.integrations.postgres import start_postgres

RATE, HEALTHY, RUNAWAY, EVERY, TARGET = 100, 0.003, 10, 20, 0.99


async def measure(postgres, driver, instrument, seconds):
    env = {
        "DATABASE_URL": f"postgresql+{driver}://postgres@127.0.0.1:{postgres.port}/postgres",
        "ONBUDGET_BUDGET": "300ms",
        "ONBUDGET_INSTRUMENT": str(instrument).lower(),
    }

    async def report(number):
        pause = HEALTHY if number % EVERY else RUNAWAY
        return (await client.send("GET", f"/report?seconds={pause}")).status

    with (
        Server("onbudget", "serve", "benchmarks.runaway_app:app", "--port=0", env=env) as server,
        RawClient((await server.ready()).port, timeout=1) as client,
    ):
        for _ in range(5):  # Fill the pool.
            await open_loop(lambda _: report(1), [0] * 5)
        results = await open_loop(report, poisson(RATE, seconds, random.Random(1)))
        await asyncio.sleep(0.1)
        left_running = postgres.running()
    postgres.query(
        "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
        "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
    )
    healthy = [each for number, each in enumerate(results) if number % EVERY]
    success = sum(each.result == 200 for each in healthy) / len(healthy)
    p50, p99 = (1000 * percentile((each.seconds for each in healthy), rank) for rank in (50, 99))
    setting = "on" if instrument else "off"
    print(f"{driver:10}{setting:12}{success:7.1%}{p50:8.0f}{p99:8.0f}{left_running:14}", flush=True)
    return success


async def main(options):
    print(f"{'driver':10}{'instrument':12}{'healthy':7}{'p50 ms':>8}{'p99 ms':>8}  left running")
    met = True
    with start_postgres() as postgres:
        for driver in options.drivers.split(","):
            await measure(postgres, driver, False, options.seconds)
            met &= await measure(postgres, driver, True, options.seconds) >= TARGET
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--drivers", default="psycopg,psycopg2,asyncpg")
    sys.exit(not asyncio.run(main(parser.parse_args())))
