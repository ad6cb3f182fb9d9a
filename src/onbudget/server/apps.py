"""Import the app that `onbudget serve` was given."""

import inspect
import os
import sys
from typing import Any, cast

from uvicorn.importer import ImportFromStringError, import_from_string

from onbudget.core.errors import ConfigError
from onbudget.server.asgi import App
from onbudget.server.wsgi import bridge


def load_app(target: str, *, factory: bool = False) -> App:
    sys.path.insert(0, os.getcwd())
    try:
        app = import_from_string(target)
    except ImportFromStringError as error:
        raise ConfigError(f"{error} Name the app as MODULE:APP, such as orders:app.") from None
    if factory:
        app = app()
    if not callable(app):
        raise ConfigError(f"{target} is a {type(app).__name__}, not an ASGI or WSGI app.")
    if _takes(app, 3) and not (_takes(app, 2) and not _is_async(app)):
        return cast(App, app)
    if _takes(app, 2):
        return bridge(app)
    raise ConfigError(f"{target} is not an ASGI or WSGI app. If it returns one, add --factory.")


def _is_async(app: Any) -> bool:
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__)


def _takes(app: Any, arguments: int) -> bool:
    try:
        inspect.signature(app).bind(*range(arguments))
    except TypeError:
        return False
    return True
