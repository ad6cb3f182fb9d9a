"""Who is calling: the name that the app gives them, or else their address."""

import inspect
import re
from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TypeAlias

from onbudget.core.errors import ConfigError
from onbudget.core.settings import RequestSettings
from onbudget.server.asgi import Scope

Identify: TypeAlias = Callable[[Scope], str | None]
_WITH_PORT = re.compile(r"\[(.*)\](?::\d+)?|([^:]*):\d+")
_MOST_HOPS = 32
_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")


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
        self._any_peer = "*" in settings.trusted_proxies
        self._proxies = [ip_network(p, strict=False) for p in settings.trusted_proxies if p != "*"]
        self._trusts_loopback = any(
            network.is_loopback or ip_address(_LOOPBACK[network.version == 6]) in network
            for network in self._proxies
        )
        # Parsing an address costs more than the limit's check, and most callers come again.
        self._judge = lru_cache(4096)(self._judge_address)

    def name(self, scope: Scope) -> str | None:
        """Who the app says that the caller is. `None` for a stranger."""
        if self._identify is not None:
            name = self._identify(scope)
            return None if name is None else str(name) or None
        return (_joined(scope, self._header) or None) if self._header else None

    def name_or_address(self, scope: Scope) -> str:
        if name := self.name(scope):
            return "name " + name  # So that no name can pass for somebody's address.
        peer, local = (scope.get("client") or ("",))[0], (scope.get("server") or ("",))[0]
        address, trusted = self._judge(peer)
        forwarded = _joined(scope, b"x-forwarded-for")
        if forwarded and local in _LOOPBACK and peer in forwarded:
            # Unasked, uvicorn believes the header of a local peer, and gives that as the peer.
            address, trusted = local, self._trusts_loopback
        if trusted or self._any_peer:
            # Each proxy appends its peer. Whatever is left of the first stranger, they wrote.
            hops = forwarded.rsplit(",", _MOST_HOPS)
            while hops and (hop := hops.pop().strip()[:64]):
                address, trusted = self._judge(hop)
                if not trusted:
                    break
        return address

    def _judge_address(self, text: str) -> tuple[str, bool]:
        """What an address counts as, and whether it is a proxy of ours."""
        if match := _WITH_PORT.fullmatch(text):
            text = match[1] or match[2] or ""
        try:
            address: IPv4Address | IPv6Address = ip_address(text)
        except ValueError:
            return text, False
        address = getattr(address, "ipv4_mapped", None) or address
        trusted = any(address in network for network in self._proxies)
        # One IPv6 subscriber has a whole /64 to pick addresses from.
        return str(address) if address.version == 4 else address.packed[:8].hex(), trusted


def _joined(scope: Scope, name: bytes) -> str:
    return b",".join([value for key, value in scope["headers"] if key == name]).decode("latin-1")
