"""Import the app that `onbudget serve` was given, and make a WSGI one speak ASGI."""

import inspect
import os
import sys
from collections.abc import Iterable
from typing import Any, cast

from uvicorn.importer import ImportFromStringError, import_from_string

from onbudget.core.deadline import remaining
from onbudget.core.errors import ConfigError
from onbudget.server.asgi import App, Message, Receive, Scope, Send

WSGI_THREADS = 40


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
        return _bridge(app)
    raise ConfigError(f"{target} is not an ASGI or WSGI app. If it returns one, add --factory.")


def _is_async(app: Any) -> bool:
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__)


def _takes(app: Any, arguments: int) -> bool:
    try:
        inspect.signature(app).bind(*range(arguments))
    except TypeError:
        return False
    return True


def _bridge(wsgi_app: Any) -> App:
    """The bridge copies the context into its threads, so the deadline is visible there."""
    from a2wsgi import WSGIMiddleware

    def unless_expired(environ: Any, start_response: Any) -> Iterable[bytes]:
        # A request cannot be taken out of the queue for a thread, but it need not run.
        if remaining() == 0:
            start_response("504 Gateway Timeout", [("Content-Length", "0")])
            return []
        if "CONTENT_LENGTH" not in environ:
            environ["wsgi.input_terminated"] = True  # Or a chunked body would read as empty.
        return cast(Iterable[bytes], wsgi_app(environ, start_response))

    bridge = cast(App, WSGIMiddleware(unless_expired, workers=WSGI_THREADS))

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        async def whole_body() -> Message:
            message = await receive()
            # The bridge would take a disconnect for the end of the body.
            if message["type"] == "http.disconnect":
                raise ConnectionAbortedError("The caller left before its body had arrived.")
            return message

        await bridge(scope, whole_body, send)

    return app
