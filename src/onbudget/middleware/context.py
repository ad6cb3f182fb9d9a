"""What the layers share about one request."""

from onbudget.config.settings import Route
from onbudget.deadlines.timers import loop_timers
from onbudget.middleware.budget.state import BudgetState
from onbudget.middleware.cors import Cors

CONTEXT = "onbudget.context"


class RequestContext:
    """One request on its way through the layers, at `scope[CONTEXT]`."""

    def __init__(self, route: Route, outer: "RequestContext | None", cors: Cors) -> None:
        self.route, self.cors = route, cors
        self.timers = timers = loop_timers()
        self.arrived = timers.clock()
        self.outer = outer
        """Set when another of our middlewares has already seen this request."""
        self.has_origin = False
        """Set by the budget layer, which reads every header anyway."""
        self.budget: BudgetState | None = None
        self.refusal: str | None = None
        """The `reason` of our own error response, if we sent one."""
        self.failed_with: int | None = None
        """Our status for an error that the handler did not catch. Part of its work may be done."""
