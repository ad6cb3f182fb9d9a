"""The adapter for aiohttp. It needs the extra `[aiohttp]`."""

from onbudget.client.aiohttp.session import ClientSession

__all__ = ["ClientSession"]
