"""`onbudget check`: do the budgets of a configuration add up?"""

import json
from pathlib import Path
from typing import Annotated

import typer

EXAMPLE = "Example: onbudget check onbudget.toml"


def check(
    file: Annotated[Path, typer.Argument(help="The configuration.")] = Path("onbudget.toml"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check that attempts and backoffs fit their budgets, and draw them as a timeline."""
    from onbudget.config.check import check_config, for_terminal
    from onbudget.config.loading import check_consistency, parse
    from onbudget.config.schema import read_toml
    from onbudget.terminal import show

    config = parse(read_toml(file), str(file))
    sections = list(check_config(config))
    ok = all(finding.level != "fail" for section in sections for finding in section.findings)
    if ok:
        check_consistency(config)  # A file that would not load must not pass.
    if as_json:
        print(json.dumps({"ok": ok, "sections": [section.as_json() for section in sections]}))
    else:
        show(for_terminal(sections))
    raise typer.Exit(0 if ok else 1)
