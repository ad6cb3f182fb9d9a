"""`onbudget plan`: find a ladder of timeouts, or judge the one given."""

import json
from pathlib import Path
from typing import Annotated

import typer

EXAMPLE = "Example: onbudget plan examples/scenarios/search.toml --timeouts 80ms,900ms"


def plan(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A scenario, in TOML.")],
    slo: Annotated[
        str | None, typer.Option(help="Such as success=99%,p95=300ms. Replaces the file's own.")
    ] = None,
    timeouts: Annotated[
        str | None, typer.Option(help="Judge this ladder, such as 50ms,1100ms.")
    ] = None,
    hedge: Annotated[
        bool, typer.Option("--hedge", help="At a rung, start the next attempt beside this one.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find the cheapest ladder of timeouts that meets an SLO, or judge the one given."""
    from onbudget import planner
    from onbudget.planner.slo import parse_slo, parse_timeouts

    result = planner.plan(
        file,
        slo=None if slo is None else parse_slo(slo),
        timeouts=None if timeouts is None else parse_timeouts(timeouts),
        hedge=hedge,
    )
    if as_json:
        print(json.dumps(result.as_json()))
    else:
        from onbudget.planner.report import sections
        from onbudget.planner.terminal import show

        show(sections(result))
    raise typer.Exit(0 if result.feasible else 1)
