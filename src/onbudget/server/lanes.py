"""Sort requests into lanes, so that one saturated route does not take down the rest."""

from functools import lru_cache

from onbudget.core.congestion import Congestion
from onbudget.server.asgi import Scope
from onbudget.server.routes import Route

MAX_BRANCHES = 32
MAX_DEPTH = 5
MAX_LANES = 1024


class Lane(Congestion):
    def __init__(self) -> None:
        super().__init__()
        self.running = 0
        """Unlike `in_flight`, this includes those that are sending their response."""
        self.branches: dict[str, Lane] = {}


class Lanes:
    """A route under `[routes]` is a lane. For the others, the app's router has not yet spoken, so
    paths form a tree, in which ids and the branches past `MAX_BRANCHES` share one lane."""

    def __init__(self) -> None:
        self._listed: dict[str, Lane] = {}
        self._root = Lane()
        self._count = 0
        self._for_path = lru_cache(MAX_LANES)(self._walk)

    def find(self, scope: Scope, route: Route) -> Lane:
        if route.name is not None:
            return self._listed.get(route.name) or self._listed.setdefault(route.name, Lane())
        return self._for_path(scope["method"] + scope["path"][:200])

    def _walk(self, path: str) -> Lane:
        lane = self._root
        for step in path.split("/", MAX_DEPTH)[:MAX_DEPTH]:
            lane = lane.branches.get(step) or self._branch(lane, step)
        return lane

    def _branch(self, lane: Lane, step: str) -> Lane:
        is_id = len(step) > 32 or any(map(str.isdigit, step))
        if is_id or len(lane.branches) >= MAX_BRANCHES:
            step = "*"
        if step not in lane.branches and self._count < MAX_LANES:
            self._count += 1
            lane.branches[step] = Lane()
        return lane.branches.get(step, lane)
