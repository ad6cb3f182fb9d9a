"""Find the embedded stores that version 0.1 made for an app with no `name`.

That version named a store after a module variable that held the app. Only the variables show which
of a module's apps a store belongs to. So they are read here, but only if such a store may exist.
"""

import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onbudget.middleware.storage.naming import default_name

_DEFAULT_NAME = re.compile(r"[\w.-]+-[0-9a-f]{12}")


def default_named_folders(root: Path) -> set[str]:
    with suppress(OSError):
        return set(filter(_DEFAULT_NAME.fullmatch, os.listdir(root)))
    return set()


def find_old_stores(unclaimed: set[str], name: str, apps: Sequence[object]) -> list[str]:
    """Which of the `unclaimed` stores belong to this app, the most likely first."""
    if unclaimed <= {name}:
        return list(unclaimed)
    return [old for old in _old_names(name, apps) if old in unclaimed]


def _old_names(name: str, apps: Sequence[object]) -> list[str]:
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
