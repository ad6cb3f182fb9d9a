"""Sort requests into partitions, so that one saturated route does not slow down the others."""

from collections import defaultdict
from functools import lru_cache

from onbudget.http.paths import fold_ids
from onbudget.middleware.shedding.concurrency import ConcurrencyLimiter

MAX_BRANCHES = 32
MAX_DEPTH = 10
MAX_PARTITIONS = 2048


class Partition(ConcurrencyLimiter):
    def __init__(self) -> None:
        super().__init__()
        self.branches: dict[str, Partition] = {}


class Partitions:
    """Each route under `[routes]` is a partition. Other routes are not known before routing, so
    their paths form a tree, in which ids and the branches past `MAX_BRANCHES` share a partition.

    A path joins the tree when the app has answered it. Until then, it shares `unknown`.
    """

    def __init__(self) -> None:
        self.unknown, self._root, self._count = Partition(), Partition(), 0
        self.listed: defaultdict[str, Partition] = defaultdict(Partition)
        self.find = lru_cache(MAX_PARTITIONS)(self._walk)

    def learn(self, path: str) -> Partition:
        """The partition of a path that the app has answered."""
        if self._count < MAX_PARTITIONS and self.find(path) is self.unknown:
            self._walk(path, grow=True)
            self.find.cache_clear()
        return self.find(path)

    def _walk(self, path: str, grow: bool = False) -> Partition:
        node, segments = self._root, fold_ids(path).split("/")[:MAX_DEPTH]
        for depth, segment in enumerate(segments, 1):
            if segment not in node.branches and len(node.branches) >= MAX_BRANCHES:
                segment = "{id}"
            if segment not in node.branches:
                if not grow:
                    return self.unknown
                new, self._count = Partition(), self._count + 1
                if depth == len(segments):  # The path keeps its requests that are in flight.
                    new, self.unknown = self.unknown, new
                node.branches[segment] = new
            node = node.branches[segment]
        return node
