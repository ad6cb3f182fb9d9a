"""`onbudget plan`: find a ladder of timeouts, or judge the one given."""

import json
import os
from typing import Annotated, Any

import typer

from onbudget.errors import ConfigError

EXAMPLE = """Example: onbudget plan examples/scenarios/search.toml --timeouts 80ms,900ms

Example: onbudget plan access.log --slo success=99.9%,p95=300ms"""


def _for_logs(words: str, metavar: str) -> Any:
    return typer.Option(help=words, metavar=metavar, rich_help_panel="For latency files")


def plan(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE...",
            help="A scenario (.toml), or logs, load-test results, traces or a histogram. "
            "They may be in gzip, and - is standard input.",
        ),
    ],
    slo: Annotated[
        str | None, typer.Option(help="Such as success=99%,p95=300ms. Replaces a scenario's own.")
    ] = None,
    timeouts: Annotated[
        str | None, typer.Option(help="Judge this ladder, such as 50ms,1100ms.")
    ] = None,
    hedge: Annotated[
        bool, typer.Option("--hedge", help="At a rung, start the next attempt beside this one.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    column: Annotated[str | None, _for_logs("The column that holds the duration.", "NAME")] = None,
    unit: Annotated[str | None, _for_logs("Its unit.", "ns|us|ms|s")] = None,
    key: Annotated[
        str | None, _for_logs("The column that is the same on repeats of one request.", "COLUMN")
    ] = None,
    route: Annotated[str | None, _for_logs("Only this route, such as /items/{id}.", "PATH")] = None,
    backoff: Annotated[str | None, _for_logs("The policy's. None unless given.", "TIME")] = None,
    html: Annotated[str | None, _for_logs("Also write a page with charts.", "FILE")] = None,
) -> None:
    """Find the cheapest ladder of timeouts that meets an SLO, or judge the one given."""
    # Our matrices are small: on a busy machine, threads would wait longer than they work.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from onbudget import planner
    from onbudget.planner.slo import parse_slo, parse_timeouts, read_time
    from onbudget.terminal import show

    goal = None if slo is None else parse_slo(slo)
    ladder = None if timeouts is None else parse_timeouts(timeouts)
    if any(file.lower().endswith(".toml") for file in files):
        from onbudget.planner.report.plan import sections

        if len(files) > 1:
            raise ConfigError("Give one scenario alone, or only latency files.")
        given = dict(column=column, unit=unit, key=key, route=route, backoff=backoff, html=html)  # noqa: C408
        if misplaced := [name for name, value in given.items() if value is not None]:
            raise ConfigError(f"--{misplaced[0]} is for latency files, not for a scenario.")
        result = planner.plan(files[0], slo=goal, timeouts=ladder, hedge=hedge)
        print(json.dumps(result.as_json())) if as_json else show(sections(result))
        raise typer.Exit(0 if result.feasible else 1)

    from onbudget.planner.logs.parsing.log_file import Reading
    from onbudget.planner.logs.planning import plan_traffic
    from onbudget.planner.logs.traffic import read_traffic
    from onbudget.planner.report import advice as report

    pause = read_time(backoff or 0, "--backoff")
    if html is not None:
        from onbudget.planner.report.page import write_page

        if os.path.realpath(html) in map(os.path.realpath, files):
            raise ConfigError(f"--html {html} would overwrite a file that is read. Name another.")
    with report.progress_bar(files) as progress:
        traffic = read_traffic(files, Reading(column, unit, key, progress))
    advice = plan_traffic(
        traffic if route is None else traffic.on_route(route), goal, ladder, hedge, pause
    )
    if html is not None:
        write_page(advice, html)
    print(json.dumps(advice.as_json())) if as_json else show(report.sections(advice))
    raise typer.Exit(0 if advice.holds else 1)
