"""Read from the command line which app this process serves, and on which addresses.

Every worker sees its server's command line, whether it was forked or spawned by `multiprocessing`.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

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


class Target(NamedTuple):
    file: Path
    module: str
    """Unlike `file`, it stays the same when a release moves to a new folder."""
    attribute: str = ""
    """Empty if the command names no app."""


def server() -> str | None:
    """The server that the command starts. `None` for any other program, which may start one."""
    program = _program_name()
    if program in _SERVERS:
        return program
    commands = (program, *(f"{program} {word}" for word in _arguments()))
    return program if any(command in _LAUNCHERS for command in commands) else None


def named_app() -> Target | None:
    """The app among the arguments: `module:app`, or for some servers a file or a bare module."""
    started, bare = server(), None
    default = _DEFAULT_ATTRIBUTE.get(started or "")
    for argument in _candidates():
        if not (match := _TARGET.fullmatch(argument)):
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


def addresses() -> set[str]:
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
        binds = (
            bind.partition(":") if bind.startswith("unix:") else bind.rpartition(":")
            for bind in _options("-b", "--bind")
        )
        found += [(left, right) for left, _, right in binds]
    return {
        form
        for left, right in found or [(host, port)]
        if left == "unix" or right.isdecimal()
        for form in (
            address_forms(right, None) if left == "unix" else address_forms(left, int(right))
        )
    }


def address_forms(host: str, port: int | None) -> set[str]:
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
    return [
        here,
        *(link / here.relative_to(to) for link, to in targets.items() if here.is_relative_to(to)),
    ]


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


def _candidates() -> Iterator[str]:
    for before, argument in pairwise(["", os.environ.get("UVICORN_APP", ""), *_arguments()]):
        if not _NOT_THE_APP.fullmatch(before):
            yield argument


def _options(*names: str) -> list[str]:
    return [value for name, value in pairwise(_arguments()) if name in names]


def _option(*names: str) -> str | None:
    return next(reversed(_options(*names)), None)
