"""Read from the command line which app this process serves, and on which addresses.

Every worker sees its server's command line: a forked one inherits it, and `multiprocessing` hands
it to a spawned one.
"""

import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

SERVERS = ("uvicorn", "gunicorn", "hypercorn", "granian", "daphne")
_LAUNCHERS = ("onbudget serve", "fastapi run", "fastapi dev", "litestar run")
# What a server takes from a module that is given without an attribute.
_DEFAULT_ATTRIBUTE = {"gunicorn": "application", "hypercorn": "app", "granian": "app"}
_TARGET = re.compile(r"(?:[aw]sgi:(?=.+:))?([^:]+)(?::([A-Za-z_][\w.]*(?:\(.+\))?)(?:\(\))?)?")
# Options whose values can look like an app.
_NOT_THE_APP = re.compile(
    r"-[cknW]|--(config|loop|http|ws|name|(worker|logger)-class|process-name|reload-[\w-]+)"
)
_LOCAL = ("", "0.0.0.0", "::", "localhost")


class Target(NamedTuple):
    file: Path
    module: str
    """The same in any folder."""
    attribute: str = ""


def server() -> str | None:
    """The server that the command starts. `None` for any other program, which may start one."""
    program = _program_name()
    if program in SERVERS:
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
    """`attribute` is as on a command line, where it may be `site.app` or `make("eu")`."""
    return hasattr(sys.modules.get(module), re.split(r"\W", attribute)[0])


def program() -> Target:
    """For a command that names no app: the script, or else the server's settings or its folder."""
    if started := server():
        config = _option("-c", "--config") or ""
        return Target(Path(config).resolve(), f"{started} {Path(config).name}")
    script = Path(sys.argv[0] if sys.argv else "")
    # This one is absolute, so it holds after a change of directory.
    main = Path(getattr(sys.modules.get("__main__"), "__file__", None) or "")
    return Target((main if main.name == script.name else script).resolve(), _program_name())


def addresses() -> set[str]:
    """Those that are written there. Others become known with their first request."""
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
        address(right, None) if left == "unix" else address(left, int(right))
        for left, right in found or [(host, port)]
        if left == "unix" or right.isdecimal()
    }


def address(host: str, port: int | None) -> str:
    """One spelling for each address. With no port, `host` is the path of a Unix socket."""
    if port is None:
        return "unix:" + (host if host.startswith("\0") else os.path.abspath(host))
    # A server that listens on every interface also holds the port on this one.
    host = host.strip("[]").removeprefix("::ffff:")
    return f"{'127.0.0.1' if host in _LOCAL else host}:{port}"


def _program_name() -> str:
    path = Path(sys.argv[0] if sys.argv else "")
    return path.parent.name if path.stem == "__main__" else path.stem


def _arguments() -> list[str]:
    """With `--option=value` as two."""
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
