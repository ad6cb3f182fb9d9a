"""`onbudget serve`"""

import os
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from onbudget.errors import ConfigError
from onbudget.serve import MAX_WORKERS

EXAMPLE = "Example: onbudget serve orders:app --port 8080 --workers 4"

Level = Literal["critical", "error", "warning", "info", "debug", "trace"]
_app, _address, _workers, _reload = (
    partial(typer.Option, rich_help_panel=title)
    for title in ("App", "Address", "Workers", "Development")
)


def serve(
    context: typer.Context,
    app: Annotated[str, typer.Argument(metavar="MODULE:APP", help="An ASGI or WSGI app.")],
    factory: Annotated[bool, _app("--factory", help="APP returns the app.")] = False,
    app_dir: Annotated[str, _app(help="The folder to import MODULE from.")] = ".",
    config: Annotated[
        Path | None, _app(help="The settings.", show_default="onbudget.toml, if present")
    ] = None,
    env_file: Annotated[Path | None, _app(help="A file of environment variables.")] = None,
    log_level: Annotated[
        Level | None,
        _app(case_sensitive=False, help="For onbudget and uvicorn.", show_default="info"),
    ] = None,
    log_config: Annotated[str | None, _app(help="Logging set-up, in JSON, YAML or INI.")] = None,
    host: Annotated[str, _address(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _address(min=0, max=65535, help="0 picks a free port.")] = 8000,
    uds: Annotated[str | None, _address(help="Listen on this Unix socket instead.")] = None,
    fd: Annotated[
        int | None, _address(min=0, max=2**31 - 1, help="Listen on this inherited socket instead.")
    ] = None,
    backlog: Annotated[
        int, _address(min=1, max=2**31 - 1, help="Connections that may wait to be accepted.")
    ] = 4096,
    root_path: Annotated[str, _address(help="The prefix that a proxy removes from paths.")] = "",
    forwarded_allow_ips: Annotated[
        str | None,
        _address(
            help="The proxies whose X-Forwarded headers count, with commas between them.",
            show_default="$FORWARDED_ALLOW_IPS, or trusted_proxies, or this machine",
        ),
    ] = None,
    ssl_certfile: Annotated[str | None, _address(help="Serve TLS with this PEM file.")] = None,
    ssl_keyfile: Annotated[str | None, _address(help="A separate file for its key.")] = None,
    workers: Annotated[
        int | None,
        _workers(
            min=1, max=MAX_WORKERS, help="Worker processes.", show_default="$WEB_CONCURRENCY, or 1"
        ),
    ] = None,
    threads: Annotated[
        int | None,
        _workers(min=1, max=10_000, help="Sync handler threads per worker.", show_default="40"),
    ] = None,
    limit_max_requests: Annotated[
        int, _workers(min=0, help="Replace a worker after this many requests. 0 is no limit.")
    ] = 0,
    limit_max_requests_jitter: Annotated[
        int, _workers(min=0, help="Add up to this many, at random for each worker.")
    ] = 0,
    reload: Annotated[
        bool, _reload("--reload", help="Restart when the code or the settings change.")
    ] = False,
    reload_dir: Annotated[
        list[str] | None, _reload(help="Watch this folder.", show_default="this one, and --app-dir")
    ] = None,
    reload_include: Annotated[list[str] | None, _reload(help="Also watch these files.")] = None,
    reload_exclude: Annotated[list[str] | None, _reload(help="Do not watch these files.")] = None,
) -> None:
    """Run an app under onbudget.toml, with no change to its code."""
    from onbudget.config.loading import DEFAULT_FILE
    from onbudget.serve.config import Options, read_config
    from onbudget.serve.listener import bind
    from onbudget.serve.log_setup import set_up_logging
    from onbudget.serve.private import check_uvicorn
    from onbudget.serve.supervisor import Supervisor

    if ssl_keyfile and not ssl_certfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile.")
    if uds is not None and fd is not None:
        raise ConfigError("--uds and --fd each name the socket to listen on. Give only one.")
    if (reload_dir or reload_include or reload_exclude) and not reload:
        raise ConfigError("--reload-dir, --reload-include and --reload-exclude need --reload.")
    if not os.path.isdir(app_dir or "."):
        raise ConfigError(f"--app-dir {app_dir} is not a folder.")
    if not root_path.isascii():
        raise ConfigError(f"--root-path {root_path} must be in ASCII.")
    options = Options(**{field.name: context.params[field.name] for field in fields(Options)})
    loaded, changes = read_config(options), None
    check_uvicorn()
    with bind(host, port, uds, fd) as sock:
        set_up_logging(loaded)
        if reload:
            from onbudget.serve.file_watch import watch

            settings = [Path(file) for file in (config or DEFAULT_FILE, env_file) if file]
            folders = reload_dir or [".", app_dir]
            next(changes := watch(folders, reload_include or (), reload_exclude or (), settings))
        raise typer.Exit(Supervisor(loaded, sock, changes).run())
