"""The adapter for httpx2."""

from onbudget.client.httpx.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
