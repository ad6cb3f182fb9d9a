"""Name an app, and choose the folder of its embedded store.

An app with no `name` is named after the command that serves it. That name is the same in every
worker and after a restart, and no other app on the machine has it.
"""

import hashlib
import os
import re
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from onbudget.middleware.asgi import Scope
from onbudget.middleware.storage import command_line


class Identity(NamedTuple):
    """What the command line shows of an app that has no `name`."""

    folder: Path
    target: command_line.Target
    apps: Sequence[object]
    """The middleware, the app inside it and the framework's app."""


class Location(NamedTuple):
    """Where an app keeps its state."""

    root: Path
    name: str
    buckets_name: str
    identity: Identity | None = None
    """If it is set, the keys may be in a store that the app used under an earlier name."""


def command_location(root: Path, scope: Scope, apps: Sequence[object]) -> Location:
    target = command_line.named_app() or command_line.program()
    name = default_name(target.file, target.attribute)
    identity = Identity(command_line.folder(target), target, [*apps, scope.get("app")])
    return Location(root, name, name + _mount_point(scope), identity)


def default_name(file: str | Path, attribute: str) -> str:
    path = Path(file).resolve()
    digest = hashlib.sha256(os.fsencode(f"{path}:{attribute}")).hexdigest()[:12]
    readable = re.sub(r"[^\w.]+", "-", f"{path.parent.name}.{path.stem}", flags=re.A)
    return f"{readable[-48:]}-{digest}"


def unique_name(scope: Scope) -> str:
    name = f"unnamed-{secrets.token_hex(8)}"
    # Litestar makes a middleware for each of its routes, and they must all get the same name.
    if hasattr(scope.get("app"), "asgi_router"):
        return str(scope["app"].state.setdefault("onbudget_name", name))
    return name


def addresses(server: Sequence[object] | None) -> set[str]:
    """Where the app is served, as far as the command line and a scope's `server` show."""
    found = command_line.addresses()
    if any(address.endswith(":0") for address in found):
        return set()  # The system chose the port, and may give it to any other app next time.
    host, port, *_ = server or ("", None)
    if host:  # For a Unix socket, servers give the path, and None or 0 as the port.
        number = int(str(port)) if str(port).isdecimal() else 0
        found |= command_line.address_forms(str(host), number or None)
    return found


def _mount_point(scope: Scope) -> str:
    """Apps that are mounted in one Starlette app each have their own rate limits."""
    if "app_root_path" not in scope:
        return ""
    parts = scope["root_path"].removeprefix(scope["app_root_path"]).split("/")
    varying = {str(value) for value in scope.get("path_params", {}).values()}
    return "/".join("*" if part in varying else part for part in parts)
