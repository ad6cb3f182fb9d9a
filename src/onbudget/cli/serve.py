"""`onbudget serve`"""

from pathlib import Path
from typing import Annotated, Literal

import typer

from onbudget.core.errors import ConfigError

EXAMPLE = "Example: onbudget serve orders:app --port 8080 --workers 4"


def serve(
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="An ASGI or WSGI app.")],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    workers: Annotated[int, typer.Option(min=1, max=256, help="Processes to run.")] = 1,
    config: Annotated[
        Path | None, typer.Option(help="The settings.", show_default="onbudget.toml, if present")
    ] = None,
    factory: Annotated[bool, typer.Option("--factory", help="APP returns the app.")] = False,
    ssl_certfile: Annotated[str | None, typer.Option(help="Serve TLS with this PEM file.")] = None,
    ssl_keyfile: Annotated[str | None, typer.Option(help="Its key, if kept apart.")] = None,
    log_level: Literal["debug", "info", "warning", "error"] = "info",
) -> None:
    """Run an app under onbudget.toml, with no change to its code."""
    from onbudget.config import load_if_present
    from onbudget.server import supervisor
    from onbudget.server.worker import Service

    if ssl_keyfile and not ssl_certfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    settings = load_if_present(config)
    service = Service(
        app, settings.server, settings.routes, factory, ssl_certfile, ssl_keyfile, log_level
    )
    raise typer.Exit(supervisor.serve(service, host, port, workers))
