"""Keep every request of an HTTP service inside a time budget."""

from importlib import import_module
from typing import TYPE_CHECKING

from onbudget.core.deadline import deadline, detached, remaining
from onbudget.core.errors import CircuitOpen, ConfigError, DeadlineExceeded, Error, PoolFull
from onbudget.core.policy import Policy, Pool

if TYPE_CHECKING:
    from onbudget.client.httpx import AsyncClient, Client
    from onbudget.client.retry import retry
    from onbudget.config import Config, load
    from onbudget.server.middleware import Middleware

__all__ = [
    "AsyncClient",
    "CircuitOpen",
    "Client",
    "Config",
    "ConfigError",
    "DeadlineExceeded",
    "Error",
    "Middleware",
    "Policy",
    "Pool",
    "PoolFull",
    "deadline",
    "detached",
    "load",
    "remaining",
    "retry",
]

# Loaded on first use, so that a client does not pay for the server, nor a server for the client.
_HOMES = {
    "AsyncClient": "client.httpx",
    "Client": "client.httpx",
    "Config": "config",
    "Middleware": "server.middleware",
    "load": "config",
    "retry": "client.retry",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'onbudget' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"onbudget.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
