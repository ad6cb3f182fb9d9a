"""Report how long a request waits, and for what."""

from typing import Self

from onbudget.deadlines.scope import DeadlineScope, request_deadline
from onbudget.errors import ConfigError


class Timed:
    """A `with` block whose time is added to the current request's log of waits."""

    is_queue = False
    _request: DeadlineScope | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> Self:
        if (request := request_deadline()) is not None:
            self._request, self._began = request, request.clock()
            request.wait_log().running[self] = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._request is not None:
            log = self._request.wait_log()
            del log.running[self]
            log.add_time(self.name, self.is_queue, self._request.clock() - self._began)

    def elapsed(self) -> float:
        return 0.0 if self._request is None else self._request.clock() - self._began


class queued(Timed):
    """Mark a wait for something scarce, such as a lock or a pool, in sync or async code.

    Put only the wait in the block, and not the work that follows it. The block reports the wait,
    and does not interrupt it. `name` appears in logs, so it must not hold user data.
    """

    is_queue = True

    def __init__(self, name: str) -> None:
        if not (isinstance(name, str) and name):
            raise ConfigError(f'queued({name!r}) needs a name, such as "the report lock".')
        super().__init__(name)
