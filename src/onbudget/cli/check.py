"""`onbudget check`: do the budgets of a configuration add up?"""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from onbudget.config.check import Section

EXAMPLE = "Example: onbudget check onbudget.toml"


def check(
    file: Annotated[Path, typer.Argument(help="The configuration.")] = Path("onbudget.toml"),
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check that attempts and backoffs fit their budgets, and draw them as a timeline."""
    from onbudget.config.check import audit
    from onbudget.config.loading import check_consistency, parse
    from onbudget.config.toml_file import read_toml

    config = parse(read_toml(file), str(file))
    calls = {name: (entry.policy, entry.pool) for name, entry in config.dependencies.items()}
    found = audit(config.server, config.routes, calls)
    holds = all(finding.level != "fail" for section in found for finding in section.findings)
    if holds:
        check_consistency(config)  # A file that would not load must not pass.
    if as_json:
        print(json.dumps({"ok": holds, "sections": [_as_json(section) for section in found]}))
    else:
        from onbudget.config.check_report import sections
        from onbudget.terminal import show

        show(sections(found))
    raise typer.Exit(0 if holds else 1)


def _as_json(section: "Section") -> dict[str, Any]:
    def ms(seconds: float) -> float | None:
        return round(seconds * 1000, 3) if seconds < math.inf else None

    return {
        "place": section.place,
        "findings": [finding._asdict() for finding in section.findings],
        "budget_ms": ms(section.budget),
        "timeline": [
            {"name": name, "start_ms": ms(start), "end_ms": ms(end)}
            for name, start, end in section.timeline
        ],
    }
