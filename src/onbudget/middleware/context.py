"""What the layers share about one request."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from onbudget.deadlines.timers import loop_timers

if TYPE_CHECKING:
    from onbudget.config.routes import Route
    from onbudget.middleware.budget.budget import Budget
    from onbudget.middleware.cors import Cors

CONTEXT = "onbudget.context"


class RequestContext:
    """One request on its way through the layers, at `scope[CONTEXT]`."""

    __slots__ = (
        "arrived",
        "budget",
        "cors",
        "failed_with",
        "on_answer",
        "outer",
        "refusal",
        "route",
        "timers",
    )

    def __init__(self, route: "Route", outer: "RequestContext | None", cors: "Cors") -> None:
        self.route, self.cors = route, cors
        self.timers = timers = loop_timers()
        self.arrived = timers.clock()
        self.outer = outer
        """Set when another of our middlewares has seen this request already."""
        self.budget: Budget | None = None
        self.on_answer: Callable[[Budget], None] | None = None
        """Called when the handler starts its response, or ends without one."""
        self.refusal: str | None = None
        """The `reason` of the problem that we answered with, if we did."""
        self.failed_with: int | None = None
        """Our status for an error that the handler let go. It may have done part of its work."""
