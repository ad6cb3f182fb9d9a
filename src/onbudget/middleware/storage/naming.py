"""Read from the command line which app this process serves and where, and name that app.

An app with no `name` is named after the command that serves it. That name is the same in every
worker and after a restart, and no other app on the machine has it. Every worker sees its
server's command line, whether it was forked or spawned by `multiprocessing`.
"""

import hashlib
import os
import re
import secrets
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from onbudget.middleware.asgi import Scope

_SERVERS = ("uvicorn", "gunicorn", "hypercorn", "granian", "daphne")
_LAUNCHERS = ("onbudget serve", "fastapi run", "fastapi dev", "litestar run")
# What a server takes from a module that is given without an attribute.
_DEFAULT_ATTRIBUTE = {"gunicorn": "application", "hypercorn": "app", "granian": "app"}
_TARGET = re.compile(r"(?:[aw]sgi:(?=.+:))?([^:]+)(?::([A-Za-z_][\w.]*(?:\(.+\))?)(?:\(\))?)?")
# Options whose values can look like an app.
_NOT_THE_APP = re.compile(
    r"-[cknW]|--(config|loop|http|ws|name|(worker|logger)-class|process-name|reload-[\w-]+)"
)
_LOCAL = ("", "0.0.0.0", "::", "localhost")
_LINK_DEPTH = 3
"""How far up a link to the release can be, as `/srv/current` is for `/srv/releases/7/backend`."""
_DEFAULT_NAME = re.compile(r"[\w.-]+-[0-9a-f]{12}")


class Target(NamedTuple):
    file: Path
    module: str
    """Unlike `file`, it stays the same when a release moves to a new folder."""
    attribute: str = ""
    """Empty if the command names no app."""


def server() -> str | None:
    """The server that the command starts. `None` for any other program, which may start one."""
    program = _program_name()
    commands = (program, *(f"{program} {word}" for word in _arguments()))
    return program if any(command in _SERVERS + _LAUNCHERS for command in commands) else None


def named_app() -> Target | None:
    """The app among the arguments: `module:app`, or for some servers a file or a bare module."""
    started, bare = server(), None
    default = _DEFAULT_ATTRIBUTE.get(started or "")
    for before, argument in pairwise(["", os.environ.get("UVICORN_APP", ""), *_arguments()]):
        if _NOT_THE_APP.fullmatch(before) or not (match := _TARGET.fullmatch(argument)):
            continue
        module, attribute = match.groups()
        file = getattr(sys.modules.get(module), "__file__", None)
        if file and attribute and defines(module, attribute):
            return Target(Path(file).resolve(), module, attribute)
        if file and default and not attribute and defines(module, default):
            bare = bare or Target(Path(file).resolve(), module, default)
        path = Path(module.removesuffix(".py") + ".py")
        if started and (attribute or module.endswith(".py")) and os.path.isfile(path):
            return Target(path.resolve(), path.stem, attribute or _option("--app") or "app")
    return bare


def defines(module: str, attribute: str) -> bool:
    """Whether the module has the attribute, which may be written `site.app` or `make("eu")`."""
    return hasattr(sys.modules.get(module), re.split(r"\W", attribute)[0])


def program() -> Target:
    """For a command that names no app: the script, or else the server's settings or its folder."""
    if started := server():
        config = _option("-c", "--config") or ""
        return Target(Path(config).resolve(), f"{started} {Path(config).name}")
    script = Path(sys.argv[0] if sys.argv else "")
    # This path is absolute, so it stays right after a change of directory.
    main = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return Target((main if main.name == script.name else script).resolve(), _program_name())


def addresses(server: Sequence[object] | None) -> set[str]:
    """Where the app is served, as far as the command line and a scope's `server` show."""
    found = _given_addresses()
    if any(address.endswith(":0") for address in found):
        return set()  # The system chose the port, and may give it to any other app next time.
    host, port, *_ = server or ("", None)
    if host:  # For a Unix socket, servers give the path, and None or 0 as the port.
        number = int(str(port)) if str(port).isdecimal() else 0
        found |= _address_forms(str(host), number or None)
    return found


def _given_addresses() -> set[str]:
    """The addresses on the command line. Others become known with their first request."""
    if _option("--fd") is not None:  # The inherited socket is used, whatever else is written.
        return set()
    port = _option("--port", "-p") or ("8000" if server() == "onbudget" else "")
    host = _option("--host") or ""
    found = [("unix", path) for path in _options("--uds", "--unix-socket")]
    if server() == "daphne":
        found += [("unix", path) for path in _options("-u")]
        host = _option("-b", "--bind") or ""
    else:
        for bind in _options("-b", "--bind"):
            parts = bind.split(":", 1) if bind.startswith("unix:") else bind.rpartition(":")
            found.append((parts[0], parts[-1]))
    forms: set[str] = set()
    for left, right in found or [(host, port)]:
        if left == "unix":
            forms |= _address_forms(right, None)
        elif right.isdecimal():
            forms |= _address_forms(left, int(right))
    return forms


def _address_forms(host: str, port: int | None) -> set[str]:
    """The forms under which an address is recorded. With no port, `host` is a socket's path."""
    if port is not None:
        # A server that listens on every interface also holds the port on this one.
        host = host.strip("[]").removeprefix("::ffff:")
        return {f"{'127.0.0.1' if host in _LOCAL else host}:{port}"}
    if host.startswith("\0"):
        return {f"unix:{host}"}
    folders = [Path()] if os.path.isabs(host) else _paths_to_cwd()
    return {f"unix:{os.path.abspath(folder / host)}" for folder in folders}


def folder(target: Target) -> Path:
    """Where the command was run. Many services run in `/`, so that identifies no app."""
    with suppress(FileNotFoundError):  # An old release's folder may have been removed.
        if (here := Path.cwd()) != here.parent:
            return here
    return target.file.parent


def _paths_to_cwd() -> list[Path]:
    """The working folder, and its paths through links such as `current`.

    The system gives only the real path. A relative path would be the same in every project.
    """
    here = Path.cwd()
    links = [Path(os.environ.get("PWD", here))]
    for parent in here.parents[:_LINK_DEPTH]:
        with suppress(OSError), os.scandir(parent) as entries:
            links += [Path(entry) for entry in entries if entry.is_symlink()]
    targets = {link: os.path.realpath(link) for link in links}
    paths = [link / here.relative_to(to) for link, to in targets.items() if here.is_relative_to(to)]
    return [here, *paths]


def _program_name() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    return path.parent.name if path.stem == "__main__" else path.stem


def _arguments() -> list[str]:
    """The arguments, with `--option=value` split in two."""
    return [
        part
        for argument in sys.argv[1:]
        for part in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]


def _options(*names: str) -> list[str]:
    return [value for name, value in pairwise(_arguments()) if name in names]


def _option(*names: str) -> str | None:
    return next(reversed(_options(*names)), None)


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


def mount_point(scope: Scope) -> str:
    """Apps that are mounted in one Starlette app each have their own rate limits."""
    if "app_root_path" not in scope:
        return ""
    parts = scope["root_path"].removeprefix(scope["app_root_path"]).split("/")
    varying = {str(value) for value in scope.get("path_params", {}).values()}
    return "/".join("*" if part in varying else part for part in parts)


def default_named_folders(root: Path) -> set[str]:
    with suppress(OSError):
        return set(filter(_DEFAULT_NAME.fullmatch, os.listdir(root)))
    return set()


def old_names(name: str, apps: Sequence[object]) -> list[str]:
    """The names that version 0.1 may have given the app, the most likely first.

    That version named a store after a module variable that held the app. Only the variables show
    which of a module's apps a store belongs to.
    """
    rank = {id(app): -n for n, app in enumerate(reversed(apps)) if app is not None}
    found = []
    # Modules are listed as they finish loading, so the app's own comes before its importers.
    for order, (module_name, module) in enumerate(sys.modules.copy().items()):
        variables = vars(module).copy() if type(module) is type(sys) else {}
        if variables.get("__file__") and not rank.keys().isdisjoint(map(id, variables.values())):
            is_script = module_name in ("__main__", "__mp_main__")
            found += [
                (rank[id(value)], is_script, order, variable, variables["__file__"])
                for variable, value in variables.items()
                if id(value) in rank
            ]
    if found:
        return [*(default_name(file, variable) for *_, variable, file in sorted(found)), name]
    # With no variable, it used the app on the command line, as `name` does, or else the scripts.
    if any(argument.partition(":")[0] in sys.modules for argument in sys.argv if ":" in argument):
        return [name]
    scripts = [os.path.realpath(argument) for argument in sys.argv if argument.endswith(".py")]
    return [name, default_name(os.getcwd(), " ".join(scripts))]
