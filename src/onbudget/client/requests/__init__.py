"""The adapter for requests. It needs the extra `[requests]`."""

from onbudget.client.requests.session import Session

__all__ = ["Session"]
