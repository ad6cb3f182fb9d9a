"""Identify a caller by the name that the app gives it, or else by its address."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import TypeAlias

from onbudget.config.settings import RequestSettings
from onbudget.errors import ConfigError
from onbudget.middleware.asgi import Scope
from onbudget.middleware.proxies import LOOPBACK, PEER, Proxies

Identify: TypeAlias = Callable[[Scope], str | None]
_LOOPBACK = (*LOOPBACK, "::ffff:127.0.0.1")


class Callers:
    def __init__(self, settings: RequestSettings, identify: Identify | None) -> None:
        if identify is not None and (
            not callable(identify) or inspect.iscoroutinefunction(identify)
        ):
            raise ConfigError(
                "Middleware: caller must be a plain function from the ASGI scope to a name. To "
                'name callers by a header, write caller_header="X-Api-Key".'
            )
        self._identify = identify
        self._header = (settings.caller_header or "").lower().encode()
        self._proxies = Proxies(settings.trusted_proxies)
        self._subscriber_of = lru_cache(4096)(self._subscriber)

    def name(self, scope: Scope) -> str | None:
        """The name that the app gives the caller, or `None` if the caller is anonymous."""
        if self._identify is not None:
            name = self._identify(scope)
            return None if name is None else str(name) or None
        return (_joined(scope, self._header) or None) if self._header else None

    def name_or_address(self, scope: Scope) -> str:
        if name := self.name(scope):
            return "name " + name  # The prefix keeps a name apart from an equal address.
        proxies, forwarded = self._proxies, _joined(scope, b"x-forwarded-for")
        peer = (scope.get(PEER, scope.get("client")) or ("",))[0]
        if forwarded:
            trusted, local = proxies.hop(peer).trusted, (scope.get("server") or ("",))[0]
            if PEER not in scope and local in _LOOPBACK and peer in forwarded:
                # By default, uvicorn trusts a local peer's header, and reports that as the peer.
                peer, trusted = local, proxies.trusts_this_machine
            if (trusted or proxies.any_peer) and (caller := proxies.caller(forwarded)):
                peer = caller.host
        return self._subscriber_of(peer)

    def _subscriber(self, host: str) -> str:
        if (address := self._proxies.hop(host).address) is None:
            return host
        # One IPv6 subscriber has a whole /64 to pick addresses from.
        return str(address) if address.version == 4 else address.packed[:8].hex()


def _joined(scope: Scope, name: bytes) -> str:
    return b",".join([value for key, value in scope["headers"] if key == name]).decode("latin-1")
