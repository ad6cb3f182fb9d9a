"""The supervisor keeps rate limits and metrics open, so they do not end with the last worker."""

from contextlib import ExitStack

from onbudget.middleware.ratelimit.shared_buckets import holding_table
from onbudget.middleware.storage.sharing import Shared
from onbudget.telemetry.logs import logger


class SharedState(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._kept: set[Shared] = set()

    def keep(self, shared: Shared) -> None:
        if shared in self._kept:
            return
        try:
            if shared.kind == "limits":
                self.enter_context(holding_table(shared.path))
            else:
                from onbudget.telemetry.prometheus import holding_counts

                self.enter_context(holding_counts(shared.path))
        except OSError as error:
            logger.warning("The %s may be reset when a worker ends: %s.", shared.kind, error)
        else:
            self._kept.add(shared)
