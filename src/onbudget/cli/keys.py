"""`onbudget keys`"""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import unquote

import typer

from onbudget.errors import ConfigError

app = typer.Typer(
    help="Find and release the idempotency keys of writes whose outcome is unknown.",
    epilog="Example: onbudget keys list",
    no_args_is_help=True,
)

ConfigFile = Annotated[
    Path | None, typer.Option(help="The settings file.", show_default="onbudget.toml, if present")
]
Name = Annotated[str | None, typer.Option(help="The app's name.", show_default="name, or all apps")]
Url = Annotated[str | None, typer.Option(help='"embedded" or a Redis URL. It overrides the file.')]
Folder = Annotated[str | None, typer.Option(help="The embedded store's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_COLUMNS = ("key", "request", "started", "name", "caller")


class UnknownWrite(NamedTuple):
    fields: dict[str, str | None]
    release: Callable[[], None]


@app.command("list", epilog="Example: onbudget keys list --name orders --json")
def list_keys(
    config: ConfigFile = None,
    name: Name = None,
    store: Url = None,
    store_dir: Folder = None,
    as_json: Json = False,
) -> None:
    """List the writes that were interrupted. Their repeats are refused until they are released."""
    with _unknown_writes(config, name=name, store=store, store_dir=store_dir) as (place, found):
        if as_json:
            print(json.dumps({"unknown": [entry.fields for entry in found]}))
        else:
            print(_table(found) if found else f"No write has an unknown outcome in {place}.")


@app.command(epilog="Example: onbudget keys release 8e03978e-40d5-43e8-bc93-6894a57f9324")
def release(
    key: Annotated[str, typer.Argument(help="A key that `onbudget keys list` shows.")],
    caller: Annotated[
        str | None, typer.Option(help='If several callers have the key: one as listed, or "-".')
    ] = None,
    config: ConfigFile = None,
    name: Name = None,
    store: Url = None,
    store_dir: Folder = None,
    as_json: Json = False,
) -> None:
    """Let the next repeat of an interrupted write run. First make sure that it took no effect."""
    with _unknown_writes(config, name=name, store=store, store_dir=store_dir) as (place, found):
        found = [entry for entry in found if entry.fields["key"] == key]
        found = [entry for entry in found if caller in (None, entry.fields["caller"] or "-")]
        if len(found) > 1:
            raise ConfigError(
                f"Several writes have this key. Add --name or --caller.\n{_table(found)}"
            )
        for entry in found:
            entry.release()
    if as_json:
        print(json.dumps({"released": [entry.fields for entry in found]}))
    elif found:
        print(f"Released {key!r}. Its next repeat will run.")
    else:
        print(f"No write with the key {key!r} has an unknown outcome in {place}.")
    raise typer.Exit(0 if found else 1)


@contextmanager
def _unknown_writes(
    config: Path | None, **flags: str | None
) -> Iterator[tuple[str, list[UnknownWrite]]]:
    """The place that was searched, and the writes with an unknown outcome, oldest first."""
    from onbudget.config.loading import load_if_present
    from onbudget.config.schema import build
    from onbudget.config.settings import RequestSettings
    from onbudget.middleware.idempotency.stores.sqlite_keys import FILE, SqliteKeyStore
    from onbudget.middleware.storage.errors import StoreError
    from onbudget.middleware.storage.folders import app_folder
    from onbudget.middleware.storage.setting import redis_url, store_root

    server = load_if_present(config).server
    table = {key: getattr(server, key) if flag is None else flag for key, flag in flags.items()}
    settings = build(RequestSettings, table, "keys:")
    url, root = redis_url(settings), store_root(settings)
    try:
        stores: dict[str, Any]
        if url is not None:
            from onbudget.middleware.idempotency.stores.redis_keys import RedisKeyStore

            stores = {str(settings.name): RedisKeyStore(url, str(settings.name))}
        else:  # Open only stores that exist, because listing must not create one.
            folders = list(root.iterdir()) if root.exists() else []
            names = [unquote(folder.name) for folder in folders if (folder / FILE).exists()]
            if flags["name"] and flags["name"] not in names:
                known = ", ".join(sorted(names)) or "none"
                raise ConfigError(f"{root} has no store named {settings.name!r}. It has: {known}.")
            names = [name for name in names if settings.name in (None, name)]
            stores = {name: SqliteKeyStore(app_folder(root, name)) for name in names}
        with ExitStack() as stack:
            claims, found = [], []
            for name, store in stores.items():
                stack.callback(store.close)
                claims += [(name, claim) for claim in store.unknown_claims()]
            for name, claim in sorted(claims, key=lambda each: each[1].started):
                started = datetime.fromtimestamp(claim.started, UTC).isoformat(timespec="seconds")
                values = claim.key, claim.request, started, name, claim.caller
                fields = dict(zip(_COLUMNS, values, strict=True))
                found.append(UnknownWrite(fields, partial(stores[name].release, claim)))
            yield "Redis" if url else str(root), found
    except (StoreError, OSError) as error:
        raise ConfigError(str(error)) from None


def _table(found: list[UnknownWrite]) -> str:
    # Callers chose the paths, so nothing in them may reach the terminal as a control code.
    rows = [[column.upper() for column in _COLUMNS]]
    for entry in found:
        cells = [cell or "-" for cell in entry.fields.values()]
        rows.append([cell if cell.isprintable() else ascii(cell) for cell in cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
