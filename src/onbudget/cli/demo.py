"""`onbudget demo`: show every mechanism at work on two real services."""

import json
import time
from typing import Annotated

import typer

from onbudget.errors import ConfigError

EXAMPLE = "Example: onbudget demo, or onbudget demo stalls restart"


def demo(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ACT]...", help="Play only these acts.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Put two real services through faults, a restart and overload, without and with onbudget."""
    from onbudget.lab import report
    from onbudget.lab.demo.acts import ACTS, ActResult, play_act
    from onbudget.lab.demo.deployment import deploy_both
    from onbudget.lab.processes import run_interruptibly

    for name in set(names or ()) - set(ACTS):
        raise ConfigError(f"There is no act {name!r}. The acts are: {', '.join(ACTS)}.")
    chosen = [name for name in ACTS if name in (names or ACTS)]
    began = time.monotonic()
    results: list[ActResult] = []
    progress = report.progress_bar(stderr=as_json)

    async def play() -> None:
        bar = progress.add_task("starting six servers", total=len(chosen) + 1)
        async with deploy_both() as sides:
            for number, name in enumerate(chosen, 1):
                title = f"{name}, act {number} of {len(chosen)}"
                progress.update(bar, description=title, completed=number)
                results.append(await play_act(name, sides))
                if not as_json:
                    progress.console.print(report.act_figures(results[-1]))

    if not as_json:
        progress.console.print(report.OPENING)
    with progress:
        run_interruptibly(play())
    seconds = time.monotonic() - began
    kept = all(all(result.promises.values()) for result in results)
    if as_json:
        acts = [result._asdict() for result in results]
        print(json.dumps({"kept": kept, "seconds": round(seconds, 1), "acts": acts}))
    else:
        progress.console.print(report.closing(results, seconds), soft_wrap=True)
    raise typer.Exit(0 if kept else 1)
