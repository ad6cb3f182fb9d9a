"""Learn from each framework which error a handler did not catch.

Starlette's errors pass through our `CancelPoint`. Litestar, like Starlette, sends its 500 while it
is handling the error, so `sys.exception()` has it. The others need the hooks in this file.
"""

import sys
from collections.abc import Callable
from typing import Any

from onbudget.deadlines.patching import wrap_method
from onbudget.retries.nesting import InnerCalls, request_calls

_SIGNALS = ("django.core.signals", "flask.signals", "quart.signals")
_METHODS = (
    ("flask.app", "Flask", "handle_user_exception"),
    ("quart.app", "Quart", "handle_user_exception"),
    ("django.core.handlers.base", "BaseHandler", "process_exception_by_middleware"),
    ("rest_framework.views", "APIView", "handle_exception"),
    ("ninja.main", "NinjaAPI", "on_exception"),
)
"""These pass an error to the app's own error handlers. No signal is sent if one of them answers."""


class RequestCalls(InnerCalls):
    uncaught: BaseException | None = None


def report_uncaught(error: BaseException | None) -> None:
    if isinstance(calls := request_calls.get(), RequestCalls):
        calls.uncaught = error


def hook_frameworks() -> None:
    """Hook the frameworks that the app has imported. We import none ourselves."""
    for module in _SIGNALS:
        signals = sys.modules.get(module)
        # Before version 2.3, Flask has signals only if blinker is installed.
        if signals and getattr(signals, "signals_available", True):
            signals.got_request_exception.connect(_on_signal)
    _hook_methods()
    if base := sys.modules.get("django.core.handlers.base"):
        # Django imports its views, and REST framework with them, only when it resolves a URL.
        wrap_method(base.BaseHandler, "resolve_request", _resolve_and_hook)


def _on_signal(sender: object, exception: BaseException | None = None, **_: object) -> None:
    report_uncaught(exception or sys.exception())


def _hook_methods() -> None:
    for module, name, method in _METHODS:
        if owner := getattr(sys.modules.get(module), name, None):
            wrap_method(owner, method, _report_and_handle)


def _report_and_handle(handle: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    report_uncaught(next((each for each in args if isinstance(each, Exception)), None))
    return handle(*args, **kwargs)


def _resolve_and_hook(resolve: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    match = resolve(*args, **kwargs)
    _hook_methods()
    return match
