"""Import the app that `onbudget serve` was given, and make it an ASGI 3 app."""

import os
import sys
from typing import Any, cast

from uvicorn.importer import ImportFromStringError, import_from_string

from onbudget.errors import ConfigError
from onbudget.middleware.asgi import App
from onbudget.middleware.interfaces import interface_of, is_factory, takes, takes_anything
from onbudget.serve.config import Options
from onbudget.serve.wsgi.bridge import THREADS, Bridge


def import_app(options: Options) -> Any:
    sys.path.insert(0, os.path.abspath(options.app_dir))
    try:
        return import_from_string(options.target)
    except ImportFromStringError as error:
        raise ConfigError(f"{error} Name the app as MODULE:APP, such as orders:app.") from None


def adapt(app: Any, options: Options) -> App:
    """Call this on the event loop, because a factory may need the loop, as it has in uvicorn."""
    name = options.target
    if options.factory and not takes(app, 0):
        raise ConfigError(f"--factory needs a function with no arguments, and {name} is not one.")
    if options.factory or is_factory(app):
        try:
            app, name = app(), f"What {name} returns"
        except TypeError:
            if options.factory or not takes_anything(app):
                raise
    # A plain function that takes any arguments must be WSGI: gunicorn runs it and uvicorn does not.
    match "wsgi" if takes_anything(app) else interface_of(app):
        case "asgi3":
            return cast(App, app)
        case "asgi2":
            return lambda scope, receive, send: app(scope)(receive, send)
        case "wsgi":
            return Bridge(app, options.threads or THREADS)
    raise ConfigError(f"{name} is a {type(app).__name__}, and not an ASGI or WSGI app.")
