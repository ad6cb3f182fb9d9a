"""Lay a plan out for a terminal."""

from collections.abc import Iterable, Iterator

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from onbudget.durations import format_duration
from onbudget.planner.evaluation import Figures, Verdict
from onbudget.planner.planning import Plan
from onbudget.planner.report import explanation
from onbudget.planner.slo import percent
from onbudget.retries.policy import Policy
from onbudget.terminal import table

_TITLES = {
    "single": "One timeout",
    "shortest": "Shortest",
    "hedged": "Hedged",
    "unhedged": "Not hedged",
}


def sections(plan: Plan) -> Iterator[RenderableType]:
    yield Text(explanation.headline(plan), "bold green" if plan.feasible else "bold red")
    if reasons := list(explanation.out_of_reach(plan)):
        yield Text("\n".join(reasons))
    if plan.lines:
        yield _slo(plan)
    yield _rungs(plan)
    yield _kinds(plan)
    if plan.alternatives:
        yield _alternatives(plan)
    yield remarks(explanation.remarks(plan))
    yield from to_paste(plan.policy)


def remarks(titled: Iterable[tuple[str, str]]) -> Table:
    return table(["", ""], [(Text(title, "bold"), text) for title, text in titled])


def to_paste(policy: Policy) -> Iterator[Text]:
    yield _to_paste("In Python", explanation.as_python(policy))
    yield _to_paste("In onbudget.toml, under [dependencies.NAME]", explanation.as_toml(policy))


def _slo(plan: Plan) -> Table:
    rows = []
    for name, wanted, got, met in plan.lines:
        figure = percent if name == "success" else format_duration
        mark = Text("met", "green") if met else Text("missed", "bold red")
        rows.append((name, figure(wanted), figure(got), mark))
    return table(["SLO", ">Wanted", ">Got", ""], rows)


def _rungs(plan: Plan) -> Table:
    steps = zip(plan.timeouts, plan.reached, explanation.purposes(plan), strict=True)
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
        attempts = explanation.attempts(figures.attempts_per_call)
        return [name, percent(share), percent(figures.success), attempts, *times]

    kinds = zip(plan.model.kinds, plan.kinds, strict=True) if len(plan.kinds) > 1 else ()
    return table(
        ["Requests", ">Share", ">Success", ">Attempts", *(f">p{p:g}" for p in plan.percentiles)],
        [*(row(kind.name, kind.share, figures) for kind, figures in kinds), row("all", 1, plan)],
    )


def _alternatives(plan: Plan) -> Table:
    def row(title: str, verdict: Verdict) -> list[str | Text]:
        rungs = ", ".join(f"{rung * 1000:.10g}" for rung in verdict.timeouts)
        missed = explanation.missed(verdict)
        return [
            title,
            rungs,
            percent(verdict.success),
            explanation.attempts(verdict.attempts_per_call),
            format_duration(verdict.percentiles[99]),
            format_duration(verdict.worst_case),
            Text(missed, "red") if missed else Text("none", "green"),
        ]

    return table(
        ["Beside it", "Ladder, ms", ">Success", ">Attempts", ">p99", ">Worst", "Misses"],
        [row("This plan", plan), *(row(_TITLES[k], v) for k, v in plan.alternatives.items())],
    )


def _to_paste(title: str, lines: str) -> Text:
    indented = "".join(f"\n    {line}" for line in lines.splitlines())
    return Text.assemble((f"{title}:", "bold"), indented, no_wrap=True)
