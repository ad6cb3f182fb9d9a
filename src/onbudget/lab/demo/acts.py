"""The acts of the demo: what each puts the services through, and what onbudget promises in it."""

import asyncio
import itertools
import random
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onbudget import planner
from onbudget.lab.demo import shop
from onbudget.lab.demo.deployment import Deployment
from onbudget.lab.demo.network import REPLY_LOST
from onbudget.lab.drill import Drill, run_drill
from onbudget.lab.load import CallResult, allow_many_sockets, open_loop, percentile, steady
from onbudget.lab.sampling import AttemptOutcomes, stratify
from onbudget.planner.evaluation import ms
from onbudget.planner.scenario import Fault, Request, Scenario, SimulatedAttempt
from onbudget.planner.slo import parse_slo

# What orders.py sets.
BUDGET, RATE, BURST = 0.8, 200, 400
USUAL_RATE = 100

T = TypeVar("T")
Figures: TypeAlias = dict[str, Any]


class Sides(NamedTuple):
    plain: Deployment
    onbudget: Deployment


class Scene(NamedTuple):
    """What an act measured, and for each of onbudget's promises whether it was kept."""

    setting: str
    figures: dict[str, Figures]
    promises: dict[str, bool]


async def calm(sides: Sides) -> Scene:
    plain, ours = await _under(sides, "calm", 1.5)
    setting = f"{USUAL_RATE} orders a second, and nothing goes wrong."
    return Scene(
        setting, {"plain": plain, "onbudget": ours}, {"every order succeeds": ours["success"] == 1}
    )


async def stalls(sides: Sides) -> Scene:
    plain, ours = await _under(sides, "stalls", 2, Fault(0.1, delay=0.8))
    promises = {
        "98% succeed": ours["success"] >= 0.98,
        "p99 within the 800 ms budget": ours["p99_ms"] <= ms(BUDGET),
        "no stock reserved twice": ours["reserved_twice"] == 0,
    }
    return Scene(
        "One call in ten to inventory is held up for 800 ms.",
        {"plain": plain, "onbudget": ours},
        promises,
    )


async def errors(sides: Sides) -> Scene:
    faults = Fault(0.05, status=503), Fault(0.05, status=REPLY_LOST)
    plain, ours = await _under(sides, "errors", 2, *faults)
    promises = {
        "98% succeed": ours["success"] >= 0.98,
        "no stock reserved twice": ours["reserved_twice"] == 0,
    }
    return Scene(
        "Inventory fails 5% of calls, and 5% of its replies get lost.",
        {"plain": plain, "onbudget": ours},
        promises,
    )


async def outage(sides: Sides) -> Scene:
    rate, down, up = 160, 3, 1.5
    hands = [[SimulatedAttempt(0, status=503)]] * (rate * down) + [[]] * round(rate * up)

    async def play(side: Deployment) -> Figures:
        outcomes = await _send(side, "outage", hands, steady(rate, down + up))
        last_failure = max((each.due for each in outcomes if not _good(each)), default=0)
        figures = await _audit(side, "outage", outcomes, attempts_of=rate * down)
        recovery = ms(max(last_failure - down, 0.0))
        return figures | {"recovery_ms": recovery if _good(outcomes[-1]) else None}

    plain, ours = await asyncio.gather(*map(play, sides))
    promises = {
        "at most 1.1 attempts an order while it is down": ours["attempts"] <= 1.1,
        f"back within {up:g} s": ours["recovery_ms"] is not None,
    }
    return Scene(
        f"Inventory is down for {down} s, and then comes back.",
        {"plain": plain, "onbudget": ours},
        promises,
    )


async def restart(sides: Sides) -> Scene:
    async def play(side: Deployment) -> Figures:
        outcomes = await _send(
            side, "restart", None, itertools.takewhile(going, steady(USUAL_RATE, 120))
        )
        return await _audit(side, "restart", outcomes)

    def going(_: float) -> bool:
        return not restarting.done()

    restarting = asyncio.gather(*(side.restart() for side in sides))
    plain, ours, _ = await asyncio.gather(play(sides.plain), play(sides.onbudget), restarting)
    setting = "Both instances of orders are replaced, one after the other."
    return Scene(
        setting,
        {"plain": plain, "onbudget": ours},
        {"no order is lost or fails": ours["success"] == 1},
    )


async def overload(sides: Sides) -> Scene:
    rate, seconds, probes = 3 / shop.PRICING, 2.2, 15

    async def play(side: Deployment) -> Figures:
        caller = side.direct(patience=BUDGET)

        async def quote(_: int) -> int:
            return (await caller.send("GET", "/quote")).status

        async def keep_busy() -> None:
            for _ in range(probes):
                await open_loop(quote, [0])

        await open_loop(quote, [0, 0])  # A route's first requests are slower than the rest.
        began = time.monotonic()
        await asyncio.gather(keep_busy(), keep_busy())
        capacity = 2 * probes / (time.monotonic() - began)
        # As a balancer has them. Otherwise the queue would hide in the kernel, on uvloop alone.
        await caller.open(round(rate * seconds))
        outcomes = await open_loop(quote, steady(rate, seconds))
        answered = sum(_good(each) and each.due + each.seconds <= seconds for each in outcomes)
        return _tally(outcomes) | {"of_capacity": answered / seconds / capacity}

    plain, ours = await asyncio.gather(*map(play, sides))
    setting = "A heavy route gets three times the requests that it can answer."
    promises = {"answers in time at 90% of capacity, untuned": ours["of_capacity"] >= 0.9}
    return Scene(setting, {"plain": plain, "onbudget": ours}, promises)


async def spike(sides: Sides) -> Scene:
    rate, seconds = 700, 2.5
    # In turn, since each needs most of a small machine.
    outcomes = await _send(sides.onbudget, "spike", None, steady(rate, seconds))
    ours = await _audit(sides.onbudget, "spike", outcomes)
    lasted = max(each.due + each.seconds for each in outcomes)
    last_second = sum(map(_good, outcomes[-rate:]))
    promises = {
        f"no more get in than {RATE} a second and a burst of {BURST}": (
            ours["reached_inventory"] <= RATE * lasted + BURST
        ),
        f"once the burst is spent, {RATE} a second succeed, within 5%": last_second >= 0.95 * RATE,
        "no stock reserved twice": ours["reserved_twice"] == 0,
    }
    await sides.plain.direct(patience=30).send("GET", "/readyz")  # Its overload is still queued.
    outcomes = await _send(sides.plain, "spike", None, steady(rate, seconds))
    plain = await _audit(sides.plain, "spike", outcomes)
    most = shop.CONNECTIONS / shop.QUERY
    setting = f"{rate} orders a second, and inventory's database can take {most:g}."
    return Scene(setting, {"plain": plain, "onbudget": ours}, promises)


async def plan_and_drill(sides: Sides) -> Scene:
    for side in sides:
        side.close()  # Or what is left of the plain side's spike would be in these figures.
    scenario = Scenario(
        (Request("quick", 0.75, 0.1), Request("slow", 0.25, 0.6)),
        (Fault(0.1, delay=1),),
        parse_slo("success=99%,p70=450ms,p95=1400ms"),
    )
    plan = planner.plan(scenario)
    single, best = await asyncio.gather(
        *(run_drill(scenario, verdict, 50, 3.2) for verdict in (plan.alternatives["single"], plan))
    )

    def missed(drill: Drill) -> list[str]:
        """By the figures on show. A drill this short would leave much to its prediction."""
        return [
            name
            for name, wanted, _, (got, _, _), _ in drill.findings
            if wanted is not None and (got < wanted if name == "success" else got > wanted)
        ]

    def figures(drill: Drill) -> Figures:
        times = {f"p{rank}_ms": ms(drill.measured.percentiles[rank]) for rank in (70, 95)}
        return {
            "success": drill.measured.success,
            **times,
            "attempts": drill.measured.attempts_per_call,
            "timeouts_ms": [ms(rung) for rung in drill.predicted.timeouts],
            "missed": missed(drill),
        }

    setting = (
        "Calls take 100 ms, but a quarter take 600 ms, and 10% stall for 1 s. "
        "The planner's ladder is drilled beside the best single timeout."
    )
    promises = {"the SLO holds: 99% succeed, p70 within 450 ms, p95 within 1.4 s": not missed(best)}
    return Scene(setting, {"single": figures(single), "ladder": figures(best)}, promises)


class Act(NamedTuple):
    name: str
    play: Callable[[Sides], Awaitable[Scene]]
    seconds: float
    """About how long it takes, for the progress bar."""


START = 2.7
ACTS = (
    Act("calm", calm, 1.5),
    Act("stalls", stalls, 2.8),
    Act("errors", errors, 2.1),
    Act("outage", outage, 4.5),
    Act("restart", restart, 4),
    Act("overload", overload, 3.3),
    Act("spike", spike, 6.5),
    Act("ladder", plan_and_drill, 5.5),
)


async def perform(
    acts: Sequence[Act],
    on_progress: Callable[[str, float], object],
    on_scene: Callable[[str, Scene], object],
) -> None:
    """`on_progress` is told what is going on, and the share of the whole that is done."""
    total, done = START + sum(act.seconds for act in acts), 0.0

    async def watched(title: str, seconds: float, work: Awaitable[T]) -> T:
        nonlocal done

        async def tick(began: float) -> None:
            while True:
                on_progress(title, (done + min(time.monotonic() - began, seconds)) / total)
                await asyncio.sleep(0.2)

        ticking = asyncio.create_task(tick(time.monotonic()))
        try:
            return await work
        finally:
            ticking.cancel()
            done += seconds

    allow_many_sockets()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onbudget-demo-"))
        sides = Sides(*(stack.enter_context(closing(Deployment(s, folder))) for s in Sides._fields))
        await watched("starting six servers", START, asyncio.gather(*(s.start() for s in sides)))
        for number, act in enumerate(acts, 1):
            title = f"{act.name}, act {number} of {len(acts)}"
            on_scene(act.name, await watched(title, act.seconds, act.play(sides)))


async def _under(sides: Sides, act: str, seconds: float, *faults: Fault) -> list[Figures]:
    """Both sides at once, with the very same faults."""
    scenario = Scenario((Request("order", 1, 0),), faults)
    hands = stratify(scenario, round(USUAL_RATE * seconds), 2, random.Random())

    async def play(side: Deployment) -> Figures:
        return await _audit(side, act, await _send(side, act, hands, steady(USUAL_RATE, seconds)))

    return await asyncio.gather(*map(play, sides))


async def _send(
    side: Deployment, act: str, hands: Sequence[AttemptOutcomes] | None, arrivals: Iterable[float]
) -> list[CallResult[int]]:
    return await open_loop(lambda n: side.order(f"{act}-{n}", hands[n] if hands else []), arrivals)


async def _audit(
    side: Deployment, act: str, outcomes: Sequence[CallResult[int]], attempts_of: int | None = None
) -> Figures:
    """What the customers saw, and what inventory did. `attempts_of` limits that average."""
    ledger = await side.ledger()
    names = [f"{act}-{number}" for number in range(len(outcomes))]
    reserved = Counter(ledger["reservations"])
    attempts = [ledger["attempts"].get(name, 0) for name in names[:attempts_of]]
    return _tally(outcomes) | {
        "reserved_twice": sum(reserved[name] > 1 for name in names),
        "reached_inventory": sum(name in ledger["attempts"] for name in names),
        "attempts": sum(attempts) / len(attempts),
    }


def _tally(outcomes: Sequence[CallResult[int]]) -> Figures:
    # A refusal takes no time, and would flatter the percentiles.
    times = [each.seconds for each in outcomes if each.result not in (429, 503)]
    return {
        "requests": len(outcomes),
        "success": sum(map(_good, outcomes)) / len(outcomes),
        **{f"p{rank}_ms": ms(percentile(times or [0.0], rank)) for rank in (50, 99)},
        "refused": len(outcomes) - len(times),
        "lost": sum(isinstance(each.result, Exception) for each in outcomes),
    }


def _good(outcome: CallResult[int]) -> bool:
    return outcome.result in (200, 201)
