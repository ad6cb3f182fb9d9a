"""Send the server's logs to the terminal, or where `--log-config` says."""

import importlib
import io
import json
import logging
import logging.config
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onbudget.errors import ConfigError
from onbudget.serve.config import ServeConfig
from onbudget.telemetry.logs import logger

_TRACE = 5  # uvicorn's level below DEBUG.
_access, _server = logging.getLogger("onbudget.access"), logging.getLogger("uvicorn.error")
_uvicorn = logging.getLogger("uvicorn")
_app_modules: set[str] = set()  # What the last configuration imported from `--app-dir`.


def set_up_logging(config: ServeConfig) -> None:
    """Set up our loggers and uvicorn's. The root logger belongs to the app."""
    options = config.options
    for each in (logger, _access, _server, _uvicorn):
        each.handlers.clear()  # The supervisor runs this again after SIGHUP.
    try:
        if options.log_config is not None:
            with _app_environment(config):
                _load(options.log_config, config.files[options.log_config])
    finally:
        _add_defaults()
    if options.log_config is None:
        _uvicorn.setLevel(logging.INFO)  # Apps log there, and uvicorn itself does not.
        _server.setLevel(logging.WARNING)
    if options.log_level is not None:
        level = logging.getLevelNamesMapping().get(options.log_level.upper(), _TRACE)
        for each in (logger, _access, _server, logging.getLogger("uvicorn.asgi")):
            each.setLevel(level)
    _server.addFilter(_without_query)


@contextmanager
def _app_environment(config: ServeConfig) -> Iterator[None]:
    """A configuration may name the app's own classes. The supervisor must not keep the app's
    variables or code afterwards, because both may change before the next SIGHUP."""
    folder = os.path.abspath(config.options.app_dir)
    while _app_modules:
        sys.modules.pop(_app_modules.pop(), None)
    importlib.invalidate_caches()
    added, modules = config.environment.keys() - os.environ.keys(), set(sys.modules)
    os.environ.update(config.environment)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)  # For a handler that imports more when it is used.
        for name in added:
            os.environ.pop(name, None)
        for name in sys.modules.keys() - modules:
            file = Path(getattr(sys.modules[name], "__file__", None) or "")
            top = Path(folder, name.partition(".")[0])
            if file.is_relative_to(top) or file == top.with_suffix(".py"):
                _app_modules.add(name)


def _load(path: str, content: bytes) -> None:
    """Load the content that the supervisor accepted, because the file may be broken by now."""
    logging.addLevelName(_TRACE, "TRACE")
    try:
        if path.endswith(".json"):
            logging.config.dictConfig(json.loads(content))
        elif path.endswith((".yaml", ".yml")):
            logging.config.dictConfig(importlib.import_module("yaml").safe_load(content))
        else:
            text = io.TextIOWrapper(io.BytesIO(content), encoding="locale")
            logging.config.fileConfig(text, disable_existing_loggers=False)
    except Exception as error:  # Each format has errors of its own.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ConfigError(f"Cannot use {path} as --log-config: {error}{cause}") from None


def _add_defaults() -> None:
    """A file that was written for uvicorn does not name our loggers, and may disable them."""
    for name, each in logging.root.manager.loggerDict.items():
        if name.partition(".")[0] in ("onbudget", "uvicorn") and isinstance(each, logging.Logger):
            each.disabled = False
    if not _server.hasHandlers():
        handler = logging.StreamHandler()
        layout = "%(asctime)s %(levelname)s [%(process)d] %(message)s"
        handler.setFormatter(logging.Formatter(layout))
        handler.addFilter(lambda record: not logging.root.handlers)
        _uvicorn.addHandler(handler)
    if not logger.hasHandlers():
        logger.handlers = [*(_server.handlers or _uvicorn.handlers)]
    if not _access.handlers:
        _access.addHandler(logging.StreamHandler(sys.stdout))
        _access.propagate = False
    for each in (logger, _access):
        each.setLevel(each.level or logging.INFO)


def _without_query(record: logging.LogRecord) -> bool:
    """uvicorn logs each WebSocket's URL, and browsers have to put their tokens in its query."""
    if '"WebSocket %s"' in str(record.msg) and isinstance(record.args, tuple):
        record.args = tuple(a.partition("?")[0] if isinstance(a, str) else a for a in record.args)
    return True
