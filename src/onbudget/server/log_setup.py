"""Send the server's logs to the terminal, or where `--log-config` says."""

import logging
import sys

from onbudget.core.errors import ConfigError
from onbudget.server.service import Options
from onbudget.telemetry.logs import logger

_TRACE = 5  # uvicorn's level below DEBUG.


def set_up_logging(options: Options) -> None:
    """Only our own logs and uvicorn's: the root logger is the app's to set up."""
    access, server = logging.getLogger("onbudget.access"), logging.getLogger("uvicorn.error")
    for each in (logger, access, server, logging.getLogger("uvicorn")):
        each.handlers.clear()  # The supervisor comes here again after SIGHUP.
    try:
        if options.log_config is not None:
            _load(options.log_config)
    finally:
        _fill_in(access, server)
    if options.log_level is not None:
        level = logging.getLevelNamesMapping().get(options.log_level.upper(), _TRACE)
        for each in (logger, server, logging.getLogger("uvicorn.asgi")):
            each.setLevel(level)
    elif options.log_config is None:
        server.setLevel(logging.WARNING)
    server.addFilter(_without_query)


def _load(path: str) -> None:
    import uvicorn

    try:
        uvicorn.Config("", log_config=path, workers=1)
    except Exception as error:  # Each format has errors of its own.
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        raise ConfigError(f"Cannot use {path} as --log-config: {error}{cause}") from None


def _fill_in(access: logging.Logger, server: logging.Logger) -> None:
    """A file that was written for uvicorn does not name our loggers, and may disable them."""
    for name, each in logging.root.manager.loggerDict.items():
        if name.partition(".")[0] in ("onbudget", "uvicorn") and isinstance(each, logging.Logger):
            each.disabled = False
    parent = logging.getLogger("uvicorn")
    if not server.hasHandlers():
        handler = logging.StreamHandler()
        layout = "%(asctime)s %(levelname)s [%(process)d] %(message)s"
        handler.setFormatter(logging.Formatter(layout))
        handler.addFilter(lambda record: not logging.root.handlers)
        parent.addHandler(handler)
    if not logger.hasHandlers():
        logger.handlers = [*(server.handlers or parent.handlers)]
    if not access.handlers:
        access.addHandler(logging.StreamHandler(sys.stdout))
        access.propagate = False
    for each in (logger, access):
        each.setLevel(each.level or logging.INFO)


def _without_query(record: logging.LogRecord) -> bool:
    """uvicorn logs the address of each WebSocket, where browsers have to put their tokens."""
    if '"WebSocket %s"' in str(record.msg) and isinstance(record.args, tuple):
        record.args = tuple(a.partition("?")[0] if isinstance(a, str) else a for a in record.args)
    return True
