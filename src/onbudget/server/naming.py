"""Name an app after where it lives: alike in every worker and after a restart, and unlike any
other app on the machine."""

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

from onbudget.core.settings import RequestSettings
from onbudget.stores.store import Store

_SERVERS = ("uvicorn", "gunicorn", "hypercorn", "granian", "daphne")
_TEST_RUNNERS = ("_pytest.", "unittest.case", "unittest.loader", "unittest.suite")
_APP_ARGUMENT = re.compile(r"([\w.]+):([A-Za-z_][\w.]*(?:\(.+\))?)(?:\(\))?")


def locate(
    store: Store, settings: RequestSettings, guard: object, wrapped: object, framework: object
) -> None:
    """Settle the store's name and folder. `guard` is the middleware, and `wrapped` its app."""
    testing = _under_test_runner()
    if store.name is None and not testing:
        if any(server in sys.modules for server in _SERVERS):
            store.name = _variable([guard, wrapped, framework]) or _command()
        else:
            store.name = _variable([guard, framework])
    # Tests and scripts must not meet the keys of their last run, nor those of a real server.
    if (testing or store.name is None) and settings.store_dir is None:
        store.root = _scratch()
    if store.name is None:
        # Kept on the app, since Litestar makes a middleware for each of its routes.
        holder = getattr(framework, "state", None) if hasattr(framework, "asgi_router") else None
        store.name = getattr(holder, "onbudget_name", f"unnamed-{secrets.token_hex(8)}")
        if holder is not None:
            holder.onbudget_name = store.name


def _under_test_runner() -> bool:
    """Whether this very process runs tests. A server that a test starts is a real one."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(frame))
    # A forked child has its parent's frames below its own.
    own = takewhile(lambda module: module != "multiprocessing.process", modules)
    return any(module.startswith(_TEST_RUNNERS) for module in own)


def _variable(candidates: Sequence[object]) -> str | None:
    """A name from the module variable that holds the first of `candidates` that any holds."""
    rank = {id(app): -n for n, app in enumerate(reversed(candidates)) if app is not None}
    found = []
    # Modules are listed as they finish loading: the one that made the app, before its importers.
    for order, (name, module) in enumerate(sys.modules.copy().items()):
        variables = vars(module) if type(module) is type(sys) else {}
        if variables.get("__file__") and not rank.keys().isdisjoint(
            map(id, list(variables.values()))
        ):
            is_script = name in ("__main__", "__mp_main__")
            found += [
                (rank[id(value)], is_script, order, variable, variables["__file__"])
                for variable, value in variables.copy().items()
                if id(value) in rank
            ]
    return _name(min(found)[4], min(found)[3]) if found else None


def _command() -> str:
    """A name from the command line, for an app that a factory made."""
    for argument in sys.argv[1:]:
        match = _APP_ARGUMENT.fullmatch(argument)
        if match and (file := getattr(sys.modules.get(match[1]), "__file__", None)):
            return _name(file, match[2])
    scripts = [argument for argument in sys.argv if argument.endswith(".py")]
    return _name(os.getcwd(), " ".join(map(os.path.realpath, scripts)))


def _name(file: str, variable: str) -> str:
    path = Path(file).resolve()
    digest = hashlib.sha256(os.fsencode(f"{path}:{variable}")).hexdigest()[:12]
    return (
        re.sub(r"[^\w.]+", "-", f"{path.parent.name}.{path.stem}", flags=re.A)[-48:] + f"-{digest}"
    )


@cache
def _scratch() -> Path:
    """A folder for this process alone. It comes into being with the first key."""
    folder, pid = Path(tempfile.gettempdir(), f"onbudget-{secrets.token_hex(8)}"), os.getpid()
    atexit.register(lambda: shutil.rmtree(folder, ignore_errors=True) if os.getpid() == pid else 0)
    return folder
