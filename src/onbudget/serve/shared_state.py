"""The supervisor's hold on rate limits and metrics, which would otherwise end with a worker."""

from contextlib import ExitStack

from onbudget.middleware.ratelimit.shared_buckets import holding_table
from onbudget.middleware.storage.sharing import Shared
from onbudget.telemetry.logs import logger


class Custody:
    def __init__(self) -> None:
        self._held: set[Shared] = set()
        self._holds = ExitStack()

    def take(self, shared: Shared) -> None:
        if shared in self._held:
            return
        try:
            if shared.kind == "limits":
                self._holds.enter_context(holding_table(shared.path))
            else:
                from onbudget.telemetry.prometheus import holding_counts

                self._holds.enter_context(holding_counts(shared.path))
        except OSError as error:
            logger.warning("The %s may be reset when a worker ends: %s.", shared.kind, error)
        else:
            self._held.add(shared)

    def close(self) -> None:
        self._holds.close()
