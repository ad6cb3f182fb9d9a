"""The time of one successful async call under a retry, a timeout and a breaker, and of import."""

import asyncio
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import nopanic
import pyresilience
import stamina
import tenacity

import onbudget
from benchmarks.ratios import interleaved, report

CALLS = 10_000


def guarded(function):
    async def with_timeout():
        async with asyncio.timeout(1):
            return await function()

    return {
        "nopanic": nopanic.compose(
            nopanic.retry(attempts=3), nopanic.circuit_breaker(), nopanic.timeout(1.0)
        )(function),
        "onbudget": onbudget.retry(onbudget.Policy(total=1))(function),
        "onbudget, with a ladder": onbudget.retry(onbudget.Policy(timeouts=[1, 1, 1]))(function),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(max_attempts=3),
            timeout=pyresilience.TimeoutConfig(seconds=1),
            circuit_breaker=pyresilience.CircuitBreakerConfig(),
        )(function),
        "stamina (no breaker)": stamina.retry(on=OSError, attempts=3)(with_timeout),
        "tenacity (no breaker)": tenacity.retry(stop=tenacity.stop_after_attempt(3))(with_timeout),
    }


async def at_once():
    pass


async def after_a_turn():
    await asyncio.sleep(0)


async def microseconds(function):
    began = time.perf_counter()
    for number in range(CALLS):
        await function()
        if number % 500 == 0:  # So that cancelled timers are cleared within the measured time.
            await asyncio.sleep(0)
    return (time.perf_counter() - began) / CALLS * 1e6


async def import_milliseconds(statement, cache):
    """Both libraries get bytecode, as pip gives them. A checkout may have none, and the time to
    compile it would then be counted for us alone."""
    program = f"import time; t = time.perf_counter(); {statement}; print(time.perf_counter() - t)"
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
    return float(subprocess.check_output([sys.executable, "-c", program], env=env)) * 1000


async def run():
    for function, what in ((at_once, "returns at once"), (after_a_turn, "waits one turn")):
        contenders = {name: partial(microseconds, f) for name, f in guarded(function).items()}
        report(f"One call that {what}", "µs", await interleaved(contenders, 7))
    statements = ["import httpx2", "import onbudget", "from onbudget import AsyncClient"]
    with tempfile.TemporaryDirectory() as cache:
        contenders = {each: partial(import_milliseconds, each, cache) for each in statements}
        report("Import", "ms", await interleaved(contenders, 7))


def main():
    asyncio.run(run())


if __name__ == "__main__":
    main()
