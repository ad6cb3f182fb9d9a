"""A ladder against a single timeout on real sockets, with every other setting at its default.

    python -m benchmarks.ladder [--duration 30]

Unlike a drill, which takes its backoff from the scenario, this keeps the client's own 100 ms.
"""

import argparse
import asyncio
import sys
from dataclasses import replace

import onbudget
from onbudget import planner
from onbudget.lab.drill import run_drill
from onbudget.lab.report import sections
from onbudget.terminal import show

RATE = 200
SCENARIO = planner.build_scenario(
    {
        "requests": [{"share": 0.75, "latency": "30ms"}, {"share": 0.25, "latency": "1s"}],
        "faults": [{"rate": 0.1, "delay": "2s"}],
        "slo": {"success": 0.99, "p70": "200ms", "p95": "2s"},
    }
)


def meets_the_slo(timeouts, duration):
    """Compare the measured figures with the SLO, and allow nothing for chance."""
    policy = onbudget.Policy(timeouts=timeouts)
    plan = planner.plan(replace(SCENARIO, backoff=policy.backoff), timeouts=timeouts)
    drill = asyncio.run(run_drill(SCENARIO, replace(plan, policy=policy), RATE, duration))
    show([*sections(drill), ""])
    slo, measured = SCENARIO.slo, drill.measured
    in_time = all(measured.percentiles[rank] <= limit for rank, limit in slo.percentiles.items())
    return in_time and measured.success >= slo.success


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--duration", type=float, default=30)
    duration = parser.parse_args(argv).duration
    ladder = meets_the_slo([0.05, 1.1, 1.1], duration)
    single = meets_the_slo([0.666, 0.666], duration)
    return 0 if ladder and not single else 1


if __name__ == "__main__":
    sys.exit(main())
