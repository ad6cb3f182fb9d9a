"""Sort requests into lanes, so that one saturated route does not take down the rest."""

from functools import lru_cache

from onbudget.config.routes import Route
from onbudget.middleware.shedding.concurrency import Congestion

MAX_BRANCHES = 32
MAX_DEPTH = 10
MAX_LANES = 2048


class Lane(Congestion):
    def __init__(self) -> None:
        super().__init__()
        self.running = 0
        """Unlike `in_flight`, this includes those that are sending their response."""
        self.branches: dict[str, Lane] = {}


class Lanes:
    """A route under `[routes]` is a lane. For the others, the app's router has not yet spoken, so
    paths form a tree, in which ids and the branches past `MAX_BRANCHES` share one lane.

    A path joins the tree once the app has shown that it knows it. Until then it is a stranger.
    """

    def __init__(self) -> None:
        self.strangers = Lane()
        self._listed: dict[str, Lane] = {}
        self._root = Lane()
        self._count = 0
        self._known = lru_cache(MAX_LANES)(self._walk)

    def find(self, path: str, route: Route) -> Lane:
        if route.name is not None:
            return self._listed.get(route.name) or self._listed.setdefault(route.name, Lane())
        return self._known(path)

    def learn(self, path: str) -> Lane:
        """The lane of a path that the app has answered."""
        if self._count < MAX_LANES and self._known(path) is self.strangers:
            self._walk(path, grow=True)
            self._known.cache_clear()
        return self._known(path)

    def _walk(self, path: str, grow: bool = False) -> Lane:
        lane, steps = self._root, path.split("/", MAX_DEPTH)[:MAX_DEPTH]
        for depth, step in enumerate(steps, 1):
            is_id = len(step) > 32 or any(map(str.isdigit, step))
            if step not in lane.branches and (is_id or len(lane.branches) >= MAX_BRANCHES):
                step = "*"
            if step not in lane.branches:
                if not grow:
                    return self.strangers
                new, self._count = Lane(), self._count + 1
                if depth == len(steps):  # It takes along its requests that are in flight.
                    new, self.strangers = self.strangers, new
                lane.branches[step] = new
            lane = lane.branches[step]
        return lane
