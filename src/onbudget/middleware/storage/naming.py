"""Name an app after the command that serves it: alike in every worker and after a restart, and
unlike any other app on the machine."""

import atexit
import hashlib
import os
import re
import secrets
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path

from onbudget.config.settings import RequestSettings
from onbudget.middleware.asgi import Scope
from onbudget.middleware.idempotency.stores.aliases import Identity
from onbudget.middleware.storage import command_line
from onbudget.middleware.storage.platforms import refuse_default_store
from onbudget.middleware.storage.store import Store

_TEST_RUNNERS = ("_pytest.", "unittest.case", "unittest.loader", "unittest.suite")


def locate(store: Store, settings: RequestSettings, scope: Scope, apps: Sequence[object]) -> None:
    """Settle the store's name and folder. `apps` are the middleware and the app inside it."""
    framework = scope.get("app")
    testing = _under_test_runner()
    named = None if testing else command_line.named_app()
    # A server says which version of the ASGI specification it follows. Most test clients do not.
    served = not testing and bool(named or "spec_version" in scope.get("asgi", ()))
    if served and settings.store is None:
        refuse_default_store()
    # A script may call its app in-process first, and then serve it.
    may_serve = any(server in sys.modules for server in command_line.SERVERS)
    if settings.name is None and not testing and (served or may_serve or settings.store_dir):
        identity = _identify(named or command_line.program(), [*apps, framework])
        store.identify(identity, _mount_point(scope))
        return
    # Tests and scripts must not meet the keys of their last run, nor those of a real server.
    if (testing or settings.name is None) and settings.store_dir is None:
        store.root = _scratch()
    if settings.name is None:
        # Kept on the app, since Litestar makes a middleware for each of its routes.
        holder = getattr(framework, "state", None) if hasattr(framework, "asgi_router") else None
        name = getattr(holder, "onbudget_name", f"unnamed-{secrets.token_hex(8)}")
        store.rename(name)
        if holder is not None:
            holder.onbudget_name = name


def addresses(scope: Scope) -> set[str]:
    """Where the app is served, as far as the command line and this call show."""
    found = command_line.addresses()
    if any(address.endswith(":0") for address in found):
        return set()  # The system chose the port, and may give it to any other app next time.
    host, port, *_ = scope.get("server") or ("", None)
    if host:  # For a Unix socket, servers give the path, and None or 0 as the port.
        number = int(str(port)) if str(port).isdecimal() else 0
        found |= command_line.spellings(str(host), number or None)
    return found


def _identify(target: command_line.Target, apps: Sequence[object]) -> Identity:
    name = _name(target.file, target.attribute)

    def is_gone(attribute: str) -> bool:
        return target.module in sys.modules and not command_line.defines(target.module, attribute)

    return Identity(name, command_line.folder(target), *target, is_gone, _older_names(apps, name))


def _mount_point(scope: Scope) -> str:
    """Tells apart the apps that are mounted in one Starlette app, each with its own limits."""
    if "app_root_path" not in scope:
        return ""
    parts = scope["root_path"].removeprefix(scope["app_root_path"]).split("/")
    varying = {str(value) for value in scope.get("path_params", {}).values()}
    return "/".join("*" if part in varying else part for part in parts)


def _under_test_runner() -> bool:
    """Whether this very process runs tests. A server that a test starts is a real one."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(frame))
    # A forked child has its parent's frames below its own.
    own = takewhile(lambda module: module != "multiprocessing.process", modules)
    return any(module.startswith(_TEST_RUNNERS) for module in own)


def _older_names(apps: Sequence[object], name: str) -> list[str]:
    """The names under which version 0.1 may have stored this app's keys, the likeliest first.

    It took one of the module variables that hold the app. With none, it took the app on the command
    line, as `name` does, or else the scripts there.
    """
    rank = {id(app): -n for n, app in enumerate(reversed(apps)) if app is not None}
    found = []
    # Modules are listed as they finish loading: the one that made the app, before its importers.
    for order, (module_name, module) in enumerate(sys.modules.copy().items()):
        variables = vars(module) if type(module) is type(sys) else {}
        if variables.get("__file__") and not rank.keys().isdisjoint(
            map(id, list(variables.values()))
        ):
            is_script = module_name in ("__main__", "__mp_main__")
            found += [
                (rank[id(value)], is_script, order, variable, variables["__file__"])
                for variable, value in variables.copy().items()
                if id(value) in rank
            ]
    if found:
        return [*(_name(file, variable) for *_, variable, file in sorted(found)), name]
    scripts = [os.path.realpath(argument) for argument in sys.argv if argument.endswith(".py")]
    if any(argument.partition(":")[0] in sys.modules for argument in sys.argv if ":" in argument):
        return [name]
    return [name, _name(os.getcwd(), " ".join(scripts))]


def _name(file: str | Path, attribute: str) -> str:
    path = Path(file).resolve()
    digest = hashlib.sha256(os.fsencode(f"{path}:{attribute}")).hexdigest()[:12]
    return (
        re.sub(r"[^\w.]+", "-", f"{path.parent.name}.{path.stem}", flags=re.A)[-48:] + f"-{digest}"
    )


@cache
def _scratch() -> Path:
    """A folder for this process alone. It comes into being with the first key."""
    folder, pid = Path(tempfile.gettempdir(), f"onbudget-{secrets.token_hex(8)}"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else 0)
    return folder
