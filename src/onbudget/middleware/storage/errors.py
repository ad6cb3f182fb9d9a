"""How a store reports that it has failed."""

import logging

log = logging.getLogger("onbudget.store")


class StoreError(Exception):
    """The store cannot be used at the moment. The message gives the place and the cause."""


class StoreFull(StoreError):
    """There is no room for a new key. Nothing was stored, and the stored keys still work."""


class Outage:
    """Logs one line when a store fails and one when it recovers, however long that takes."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._state: dict[str, object] = {}

    def begin(self, cause: object) -> None:
        this_call = object()
        # `setdefault` is atomic, which matters because several threads fail together.
        if self._state.setdefault("begun", this_call) is this_call:
            log.error("%s: %s", self._consequence, cause)

    def end(self) -> None:
        if self._state.pop("begun", None):
            log.info("The store has recovered.")
