"""The `onbudget` command. Each command imports what it needs when it runs, to start quickly."""

import sys
from typing import Annotated

import typer

from onbudget.cli import check, demo, drill, keys, plan, serve
from onbudget.errors import ConfigError

app = typer.Typer(
    help="Keep every request of an HTTP service inside a time budget.",
    epilog="Example: onbudget demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _version(requested: bool) -> None:
    if requested:
        from importlib.metadata import version

        print("onbudget", version("onbudget"))
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")


@app.callback()
def _commands(version: Annotated[bool, _VERSION] = False) -> None:
    """The exit status is 0 for success, 1 for a failed check and 2 for bad input."""


app.command(epilog=demo.EXAMPLE)(demo.demo)
app.command(epilog=check.EXAMPLE)(check.check)
app.command(epilog=plan.EXAMPLE)(plan.plan)
app.command(epilog=drill.EXAMPLE)(drill.drill)
app.command(epilog=serve.EXAMPLE)(serve.serve)
app.add_typer(keys.app, name="keys")


def main() -> None:
    try:
        app(prog_name="onbudget")
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
