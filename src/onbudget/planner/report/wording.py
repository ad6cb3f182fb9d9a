"""Advice in words and in tables of text, for the terminal and the page alike."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onbudget.durations import format_duration
from onbudget.planner.confidence import lower_bound
from onbudget.planner.evaluation import Evaluation
from onbudget.planner.logs.planning import WELL_EXPLAINED, Advice, answer_times
from onbudget.planner.logs.routes import UNNAMED
from onbudget.planner.logs.traffic import Observed
from onbudget.planner.planning import Plan
from onbudget.planner.report import plan as explanation
from onbudget.planner.slo import percent


class Grid(NamedTuple):
    """A title that begins with ">" has its column set to the right."""

    titles: list[str]
    rows: list[list[str]]


def _share(share: float) -> str:
    return percent(round(share, 3))


def _success(share: float) -> str:
    return percent(math.floor(share * 1e5 + 1e-6) / 1e5)


def headline(advice: Advice) -> str:
    plan, hopeful = advice.plan, advice.hopeful
    if plan is None or hopeful is None:
        requests, failures = advice.observed[:2]
        return f"{requests:,} requests, of which {failures:,} failed. Give --slo to get a ladder."
    ladder = f"{'hedged ' if plan.policy.hedge else ''}ladder {explanation.format_ladder(plan)}"
    if not plan.lines:
        return f"The {ladder} gives at least {_success(plan.success)} success."
    if advice.holds:
        return f"The {ladder} meets the SLO, even on the cautious reading."
    if hopeful.feasible:
        return f"The {ladder} may meet the SLO, but this traffic does not prove it."
    return f"The {ladder} misses {explanation.missed(hopeful)}, even on the hopeful reading."


def routes(advice: Advice) -> Grid:
    def row(name: str, seen: Observed) -> list[str]:
        times = ["-" if ms is None else format_duration(ms / 1000) for ms in seen[2:]]
        return [name, f"{seen.requests:,}", f"{seen.failures:,}", *times]

    rows = [row(name, seen) for name, seen in advice.routes.items()]
    if more := len(advice.traffic.route_sizes()) - len(rows):
        rows.append([f"and {more:,} more", *[""] * 5])
    if len(rows) > 1 or UNNAMED in advice.routes:
        rows = [*rows[: len(rows) * (len(rows) > 1)], row("all", advice.observed)]
    grid = Grid(["Route", ">Requests", ">Failed", ">p50", ">p95", ">Max"], rows)
    width = 3 if advice.traffic.is_histogram else 6
    return Grid(grid.titles[:width], [each[:width] for each in rows])


def readings(advice: Advice, plan: Plan, hopeful: Evaluation) -> Grid:
    verdicts = advice.steps[0].cautious, plan, hopeful
    lines = {line.name: line for line in plan.lines}
    hoped = {line.name: line.met for line in hopeful.lines}

    def row(name: str, figures: list[str]) -> list[str]:
        if name not in lines:
            return [name, "", *figures, ""]
        wanted = (percent if name == "success" else format_duration)(lines[name].wanted)
        state = "met" if lines[name].met else "unproven" if hoped[name] else "missed"
        return [name, wanted, *figures, state]

    once = lower_bound(verdicts[0].success, advice.evidence.calls)
    rows = [row("success", [_success(share) for share in (once, plan.success, hopeful.success)])]
    for rank in plan.percentiles:
        rows.append(row(f"p{rank:g}", [format_duration(v.percentiles[rank]) for v in verdicts]))
    worst = ["", *(format_duration(each.worst_case) for each in verdicts[1:])]
    rows.append(row("budget" if "budget" in lines else "worst case", worst))
    rows.append(row("attempts", [f"{round(each.attempts_per_call, 3):g}" for each in verdicts]))
    return Grid(["", ">Wanted", ">One attempt", ">Cautious", ">Hopeful", ""], rows)


def rungs(plan: Plan) -> Grid:
    times, answered = answer_times(plan.model)
    within = np.append(0, answered)[times.searchsorted(plan.timeouts)]
    steps = enumerate(zip(plan.timeouts, plan.reached, within, strict=True), 1)
    rows = [[str(n), format_duration(rung), *map(_share, shares)] for n, (rung, *shares) in steps]
    return Grid(["Rung", ">Timeout", ">Calls that reach it", ">Requests answered in it"], rows)


def trade_off(advice: Advice) -> Grid:
    """Each figure as a range between the two readings."""

    def span(low: str, high: str) -> str:
        return low if low == high else f"{low} to {high}"

    rows = []
    for cautious, hopeful in advice.steps:
        start = format_duration(cautious.timeouts[0]) if cautious.policy.hedge else "never"
        times = [
            span(*map(format_duration, sorted(v.percentiles[rank] for v in (cautious, hopeful))))
            for rank in (95, 99)
        ]
        success = span(*map(_success, sorted([cautious.success, hopeful.success])))
        rows.append([start, "+" + _share(cautious.attempts_per_call - 1), success, *times])
    return Grid(["Hedge at", ">Load", ">Success", ">p95", ">p99"], rows)


def remarks(advice: Advice) -> Iterator[tuple[str, str]]:
    """What one should know of the figures, each with a title."""
    traffic, plan = advice.traffic, advice.plan
    skipped = "".join(f" Skipped {count:,}: {why}." for why, count in traffic.skipped.items())
    yield "Format", f"{', '.join(traffic.formats)}.{skipped}"
    if traffic.is_histogram:
        yield "Buckets", "Each request is taken at the top of its bucket, so times may be too long."
    if "hey" in traffic.formats:
        yield "Failures", "hey writes no row for a request with no response: see its own summary."
    if advice.lower_bounds:
        unseen = f"{advice.lower_bounds:,} requests were not seen to their end."
        yield "Cut off", f"{unseen} Their times count only as lower bounds."
    yield "Evidence", _evidence(advice)
    if advice.needed is not None:
        needed = "No number can" if advice.needed == math.inf else f"It takes {advice.needed:,.0f}"
        few = f"{advice.evidence.calls:,} calls cannot vouch for this SLO."
        yield "Too few", f"{few} {needed}, even if every one is good."
    if len(advice.routes) > 1:
        yield "Routes", "These figures mix the routes. Plan for one with --route."
    if plan is None:
        return
    yield "Success", "The cautious figure is a lower bound, at 95% confidence."
    if plan.slo.success is None and plan.slo.percentiles and not plan.feasible:
        yield "Percentiles", "The SLO sets no success, so only calls that are answered meet them."
    if plan.searched and plan.policy.hedge:
        yield "Hedging", "No attempt is cut before the ladder ends. It needs the async client."
    if len(plan.timeouts) > 1 and any(name.startswith(("POST", "PATCH")) for name in advice.routes):
        yield "Writes", "A POST or PATCH is tried again only with idempotency_keys=True."
    yield from (
        each for each in explanation.notes(plan) if each[0] in ("Headroom", "Outage", "Quota")
    )


def _evidence(advice: Advice) -> str:
    evidence, aside = advice.evidence, advice.evidence.set_aside
    if not evidence.repeats:
        words = [
            "Nothing here shows whether trying again helps. The cautious reading is that a slow or "
            "failed request would be so every time; the hopeful one, that each attempt is new."
        ]
    else:
        words = [f"{evidence.repeats:,} attempts repeat an earlier request."]
        if evidence.again is not None:
            words += [f"Slowness or failure comes back in {_share(evidence.again)} of repeats."]
        if evidence.explained < WELL_EXPLAINED:
            words += [
                f"They speak for {_share(evidence.explained)} of the slow and failed requests; "
                "the cautious reading takes the rest to be so every time."
            ]
    if aside["label"]:
        words += [
            f"{aside['label']:,} rows share a key with no id or query in it, which may stand for "
            "many requests. If each URL is one request, give --key url."
        ]
    if aside["spell"]:
        words += [f"{aside['spell']:,} rows fell in slow spells, where a retry would be slow too."]
    if aside["cold"]:
        words += [f"{aside['cold']:,} rows were slow only at first sight, as with a cold cache."]
    unsettled = advice.plan is None or not advice.holds
    if unsettled and evidence.explained < WELL_EXPLAINED and not advice.traffic.is_attempt_log:
        words += ["To find out, run a hedged ladder with attempt_log=FILE, and plan from that."]
    return " ".join(words)
