"""`onbudget demo`: the whole chain at work on two real services."""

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
    """Put two real services through faults, a restart and overload: plain, and on onbudget."""
    from rich.console import Console

    from onbudget.lab.demo import report
    from onbudget.lab.demo.acts import ACTS, Scene, perform
    from onbudget.lab.processes import run_interruptibly
    from onbudget.lab.report import progress_bar

    known = [act.name for act in ACTS]
    for name in set(names or ()) - set(known):
        raise ConfigError(f"There is no act {name!r}. The acts are: {', '.join(known)}.")
    acts = [act for act in ACTS if act.name in (names or known)]
    began = time.monotonic()
    scenes: dict[str, Scene] = {}
    console = Console(stderr=as_json, highlight=False)

    def advance(title: str, share: float) -> None:
        progress.update(bar, description=title, completed=share)

    def show(name: str, scene: Scene) -> None:
        scenes[name] = scene
        if not as_json:
            console.print(report.scene(name, scene))

    if not as_json:
        console.print(report.OPENING)
    with progress_bar(console) as progress:
        bar = progress.add_task("", total=1)
        run_interruptibly(perform(acts, advance, show))

    seconds = time.monotonic() - began
    kept = all(all(scene.promises.values()) for scene in scenes.values())
    if as_json:
        played = [{"name": name, **scene._asdict()} for name, scene in scenes.items()]
        print(json.dumps({"kept": kept, "seconds": round(seconds, 1), "acts": played}))
    else:
        console.print(report.closing(scenes, seconds), soft_wrap=True)
    raise typer.Exit(0 if kept else 1)
