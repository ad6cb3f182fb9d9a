"""Lay a plan out for a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from onbudget.durations import format_duration
from onbudget.planner.evaluation import EPSILON, Evaluation, Figures, evaluate
from onbudget.planner.model import HEADROOMS, Ending, Kind, Model
from onbudget.planner.planning import ASSUMED_SUCCESS, Plan
from onbudget.planner.search import MAX_RUNGS
from onbudget.planner.slo import LONGEST, Slo, percent, written
from onbudget.retries.policy import DEFAULT_RETRY_QUOTA, Policy
from onbudget.terminal import table

_TITLES = {
    "single": "One timeout",
    "shortest": "Shortest",
    "hedged": "Hedged",
    "unhedged": "Not hedged",
}


def sections(plan: Plan) -> Iterator[RenderableType]:
    yield Text(headline(plan), "bold green" if plan.feasible else "bold red")
    if reasons := list(out_of_reach(plan)):
        yield Text("\n".join(reasons))
    if plan.lines:
        yield _slo(plan)
    yield _rungs(plan)
    yield _kinds(plan)
    if plan.alternatives:
        yield _alternatives(plan)
    yield remarks(notes(plan))
    yield from to_paste(plan.policy)


def remarks(titled: Iterable[tuple[str, str]]) -> Table:
    return table(["", ""], [(Text(title, "bold"), text) for title, text in titled])


def to_paste(policy: Policy) -> Iterator[Text]:
    yield _to_paste("In Python", as_python(policy))
    yield _to_paste("In onbudget.toml, under [dependencies.NAME]", as_toml(policy))


def _slo(plan: Plan) -> Table:
    rows = []
    for name, wanted, got, met in plan.lines:
        figure = percent if name == "success" else format_duration
        mark = Text("met", "green") if met else Text("missed", "bold red")
        rows.append((name, figure(wanted), figure(got), mark))
    return table(["SLO", ">Wanted", ">Got", ""], rows)


def _rungs(plan: Plan) -> Table:
    steps = zip(plan.timeouts, plan.reached, purposes(plan), strict=True)
    return table(
        ["Rung", ">Timeout", ">Calls", "What it is for"],
        [
            (str(number), format_duration(rung), percent(reached), purpose)
            for number, (rung, reached, purpose) in enumerate(steps, 1)
        ],
    )


def _kinds(plan: Plan) -> Table:
    def row(name: str, share: float, figures: Figures) -> list[str]:
        times = map(format_duration, figures.percentiles.values())
        return [
            name,
            percent(share),
            percent(figures.success),
            attempts(figures.attempts_per_call),
            *times,
        ]

    kinds = zip(plan.model.kinds, plan.kinds, strict=True) if len(plan.kinds) > 1 else ()
    return table(
        ["Requests", ">Share", ">Success", ">Attempts", *(f">p{p:g}" for p in plan.percentiles)],
        [*(row(kind.name, kind.share, figures) for kind, figures in kinds), row("all", 1, plan)],
    )


def _alternatives(plan: Plan) -> Table:
    def row(title: str, verdict: Evaluation) -> list[str | Text]:
        rungs = ", ".join(f"{rung * 1000:.10g}" for rung in verdict.timeouts)
        names = missed(verdict)
        return [
            title,
            rungs,
            percent(verdict.success),
            attempts(verdict.attempts_per_call),
            format_duration(verdict.percentiles[99]),
            format_duration(verdict.worst_case),
            Text(names, "red") if names else Text("none", "green"),
        ]

    return table(
        ["Beside it", "Ladder, ms", ">Success", ">Attempts", ">p99", ">Worst", "Misses"],
        [row("This plan", plan), *(row(_TITLES[k], v) for k, v in plan.alternatives.items())],
    )


def _to_paste(title: str, lines: str) -> Text:
    indented = "".join(f"\n    {line}" for line in lines.splitlines())
    return Text.assemble((f"{title}:", "bold"), indented, no_wrap=True)


def format_ladder(verdict: Evaluation) -> str:
    """Such as "50 ms, 1.1 s, 1.1 s"."""
    return ", ".join(map(format_duration, verdict.timeouts))


def attempts(count: float) -> str:
    return f"{round(count, 4):g}"


def headline(plan: Plan) -> str:
    subject = f"The {'hedged ' if plan.policy.hedge else ''}ladder {format_ladder(plan)}"
    cost = f"{attempts(plan.attempts_per_call)} attempts per call"
    if plan.attempts_per_call == 1:
        cost = "one attempt per call"
    if plan.nearest is not None and not plan.feasible:
        return f"No {'hedged ' if plan.policy.hedge else ''}ladder meets the SLO."
    if not plan.lines:
        return f"{subject} gives {percent(plan.success)} success, at {cost}."
    if plan.feasible and plan.slo.success is None and plan.success < ASSUMED_SUCCESS - EPSILON:
        return f"{subject} meets the SLO, at {cost}, but {percent(1 - plan.success)} of calls fail."
    if plan.feasible:
        return f"{subject} meets the SLO, at {cost}."
    return f"{subject} misses {missed(plan)}, at {cost}."


def missed(verdict: Evaluation) -> str:
    return _listed([line.name for line in verdict.lines if not line.met])


def _listed(names: Sequence[str]) -> str:
    if len(names) > 4:
        names = [*names[:3], f"{len(names) - 3} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _let_through(kind: Kind, limit: float) -> float:
    """The share of a kind's good answers that come before `limit`."""
    good = kind.endings == Ending.GOOD
    in_time = kind.chances[good & (kind.seconds < limit - 1e-9)].sum()
    return float(in_time / kind.chances[good].sum()) if in_time else 0.0


def purposes(plan: Plan) -> Iterator[str]:
    """What each rung is for."""
    kinds = sorted((k for k in plan.model.kinds if k.share), key=lambda kind: -kind.share)
    served: set[Kind] = set()
    for step, rung in enumerate(plan.timeouts):
        beside = plan.policy.hedge and step + 1 < len(plan.timeouts)
        through = {kind: _let_through(kind, rung) for kind in kinds}
        fitting = [kind for kind in kinds if through[kind] >= 0.5]
        slow = _listed([kind.name for kind in kinds if kind not in fitting])
        new = _listed([kind.name for kind in fitting if kind not in served])
        if plan.reached[step] == 0:
            yield "Never reached as things stand."
        elif min(through.values()) > 0.9999:
            yield f"{'Another try, long' if step else 'Long'} enough for even the slowest answer."
        elif not fitting:
            chance = sum(kind.share * through[kind] for kind in kinds)
            yield f"Long enough for {percent(round(chance, 3))} of answers."
        else:
            words = f"Long enough for {new if len(kinds) > 1 else 'a usual answer'}"
            if not new:
                again = _listed([kind.name for kind in fitting])
                words = f"Another try for {again}" if slow else "Another try"
            cuts = [slow] if slow and new else []
            cuts += ["slow attempts"] if min(through[kind] for kind in fitting) <= 0.9999 else []
            verb = "Hedges" if beside else "Cuts"
            yield f"{words}. {verb} {', and '.join(cuts)}." if cuts else f"{words}."
        served.update(fitting)


def out_of_reach(plan: Plan) -> Iterator[str]:
    """For each line that the nearest SLO had to loosen, the reason."""
    slo, nearest = plan.slo, plan.nearest
    if nearest is None or plan.feasible:
        return
    if slo.success is not None and nearest.success != slo.success:
        yield f"success={percent(slo.success)} is out of reach: {_why_failing(plan.model)}."
    may_fail = 1 - (nearest.success or 0)
    kept: dict[float, float] = {}
    for rank, limit in slo.percentiles.items():
        if nearest.percentiles[rank] != limit:
            why = _why_slow(
                plan.model, limit, may_fail + 1 - rank / 100, Slo(nearest.success, kept)
            )
            yield f"p{rank:g}={written(limit)} is out of reach: {why}."
        kept[rank] = nearest.percentiles[rank]
    if slo.budget is not None and nearest.budget != slo.budget:
        why = _why_slow(plan.model, slo.budget, may_fail, Slo(nearest.success, kept))
        yield f"budget={written(slo.budget)} is out of reach: {why}."
    yield f"The nearest SLO that can be met with headroom is {nearest}."
    if (hedged := plan.alternatives.get("hedged")) and hedged.feasible:
        yield "A hedged ladder meets the SLO as it stands: add --hedge."
    yield f"The ladder for the nearest SLO is {format_ladder(plan)}."


def _why_failing(model: Model) -> str:
    patient = Policy(timeouts=[LONGEST] * MAX_RUNGS, backoff=0)
    best, stressed = (
        percent(evaluate(Model(world.kinds), patient, Slo()).success)
        for world in (model, model.under_stress(HEADROOMS[0]))
    )
    return (
        f"{MAX_RUNGS} attempts with all the time that they want succeed for {best} of calls, "
        f"and for {stressed} when faults are 10% more frequent"
    )


def _why_slow(model: Model, limit: float, spare: float, others: Slo) -> str:
    hopeless = [kind for kind in model.kinds if _let_through(kind, limit + 1e-6) == 0]
    share = sum(kind.share for kind in hopeless) / sum(kind.share for kind in model.kinds)
    if share <= spare:
        return f"the attempts that {others} needs take longer, once they have headroom"
    names = f" ({_listed([kind.name for kind in hopeless])})" if len(model.kinds) > 1 else ""
    return (
        f"{percent(share)} of calls{names} get no answer in {format_duration(limit)}, however "
        f"often they are tried, and only {percent(1 - (others.success or 0))} may fail"
    )


def notes(plan: Plan) -> Iterator[tuple[str, str]]:
    """What else one should know before pasting it, each with a title."""
    if plan.searched and plan.slo.success is None:
        aim = f"aims at {percent(ASSUMED_SUCCESS)}, or as near as the other lines allow"
        yield "Success", f"The SLO sets none, so the plan {aim}: it gives {percent(plan.success)}."
    if plan.headroom is not None:
        yield (
            "Headroom",
            f"The {'nearest ' if plan.nearest else ''}SLO still holds with every latency "
            f"{percent(plan.headroom)} plus 5 ms longer, and every fault 10% more frequent.",
        )
    elif plan.lines and plan.feasible:
        yield (
            "Headroom",
            "None: it misses the SLO with every latency 5% plus 5 ms longer, and every fault 10% "
            f"more frequent{', and no ladder that holds then was found' if plan.searched else ''}.",
        )
    if plan.outage_attempts > 1:
        yield (
            "Outage",
            f"When every attempt times out, a call makes {attempts(plan.outage_attempts)} attempts "
            f"and takes up to {format_duration(plan.worst_case)}. Once the retry quota is empty, "
            "it makes one.",
        )
    else:
        yield "Outage", "When every attempt times out, a call makes one attempt: no added load."
    if plan.policy.retry_quota > DEFAULT_RETRY_QUOTA:
        yield (
            "Quota",
            f"It needs {plan.retries_per_success:.2f} retries for each success, and more in a "
            f"burst. The default retry quota earns {DEFAULT_RETRY_QUOTA:g}, so the lines below "
            f"set {plan.policy.retry_quota:g}.",
        )
    share, seconds = plan.error
    parts = [percent(round(share + 4e-5, 4))] if share > 1e-9 else []
    parts += [format_duration(max(seconds, 1e-4))] if seconds else []
    if parts:
        yield "Precision", f"Calculated. Times may be too long by up to {' plus '.join(parts)}."
    else:
        yield "Precision", "Exact: calculated, not sampled."


def as_python(policy: Policy) -> str:
    def number(seconds: float) -> str:
        return repr(round(seconds, 9)).removesuffix(".0")

    settings = [f"timeouts=[{', '.join(map(number, policy.timeouts or ()))}]"]
    settings += [f"backoff={number(policy.backoff)}"]
    settings += [] if policy.total is None else [f"total={number(policy.total)}"]
    settings += ["hedge=True"] if policy.hedge else []
    if policy.retry_quota != DEFAULT_RETRY_QUOTA:
        settings += [f"retry_quota={policy.retry_quota:g}"]
    return f"policy = onbudget.Policy({', '.join(settings)})"


def as_toml(policy: Policy) -> str:
    rungs = ", ".join(f'"{written(rung)}"' for rung in policy.timeouts or ())
    lines = [f"timeouts = [{rungs}]", f'backoff = "{written(policy.backoff)}"']
    lines += [] if policy.total is None else [f'total = "{written(policy.total)}"']
    lines += ["hedge = true"] if policy.hedge else []
    if policy.retry_quota != DEFAULT_RETRY_QUOTA:
        lines += [f"retry_quota = {policy.retry_quota:g}"]
    return "\n".join(lines)
