"""Scenarios for the planner's tests."""

from pathlib import Path

from onbudget.planner import build_scenario
from onbudget.planner.scenario import Fault, Request, Scenario

EXAMPLES = Path(__file__).parents[2] / "examples" / "scenarios"

QUICK_AND_SLOW = build_scenario(
    {
        "requests": [
            {"name": "quick", "share": 0.75, "latency": "30ms"},
            {"name": "slow", "share": 0.25, "latency": "1s"},
        ],
        "faults": [{"rate": 0.1, "delay": "2s"}],
        "slo": {"success": 0.99, "p70": "200ms", "p95": "2s"},
    }
)


def random_scenario(rng, backoff=0.0):
    """Odd fractions of a millisecond keep any two events from falling on one instant."""
    shares = rng.choice([[1], [0.8, 0.2]])
    requests = [
        Request(f"kind {n}", share, (rng.randrange(5, 60 + 200 * n) + 0.371) / 1000)
        for n, share in enumerate(shares)
    ]
    faults = [
        Fault(rng.choice([0.05, 0.2]), (rng.randrange(20, 300) + 0.113) / 1000),
        Fault(rng.choice([0.05, 0.3]), rng.choice([0, 0.017023, 0.090023]), error=True),
        Fault(0.02, 0.033007, status=rng.choice([429, 501, 503])),
    ]
    return Scenario(tuple(requests), tuple(rng.sample(faults, 2)), backoff=backoff)
