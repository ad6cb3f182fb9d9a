"""Search for the best ladder.

Ladders grow a rung at a time, from the timeouts that just let some answer through. One that
already misses a percentile, or already costs more than the best so far, cannot be mended by
further rungs and is dropped. That is exhaustive for a scenario of a few fixed latencies. Where
there are too many ladders, a varied few grow on, and the best are then refined by small steps.

Rungs are whole milliseconds here.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from onbudget.planner.evaluation import EPSILON, shortfalls
from onbudget.planner.evaluators import walk
from onbudget.planner.model import HEADROOMS, SLACK, Ending, Flags, Floats, Ints, Model
from onbudget.planner.outcome_table import COARSE, MS, Table, microseconds
from onbudget.planner.slo import LONGEST, Slo

MAX_RUNGS = 5
EFFORT = 120_000
"""About how many paths one search follows for each length of ladder."""
_TIMEOUTS = 24
"""The most timeouts tried for one rung before refining."""
_STEPS = (0.4, 0.2, 0.1, 0.05, 0.025, 0.01)

Ladder = tuple[int, ...]
Goal = Literal["attempts", "worst case", "any"]


class Score(NamedTuple):
    """One value for each ladder of a batch."""

    ladders: Floats
    miss: Floats
    """How far it is from the SLO in the worst model. Zero if it meets it."""
    late: Floats
    """The percentiles' part of `miss`."""
    attempts: Floats
    stressed: Floats
    """Attempts per call in the last model."""
    failing: Floats
    work: float


class Found(NamedTuple):
    key: tuple[float, ...]
    """How far the ladder is from what was asked, then its costs in the order that they matter."""
    ladder: Ladder

    @property
    def meets(self) -> bool:
        return self.key[0] == 0


class Search:
    """Ladders that meet `slo` in `model`, and under stress at each of `headrooms`."""

    def __init__(
        self, model: Model, slo: Slo, hedge: bool, headrooms: Sequence[float] = HEADROOMS[:1]
    ) -> None:
        self._slo, self._hedge = slo, hedge
        models = [model, *map(model.under_stress, headrooms)]
        # Paths too rare to move any line that depends on time need not be told apart.
        timed = [rank / 100 for rank in slo.percentiles]
        timed += [slo.success or 0.0] if slo.budget else []
        self._table = Table(models, COARSE._replace(rare=(1 - max(timed, default=0)) / 100))
        self._budget = math.inf if slo.budget is None else float(microseconds(slo.budget))
        self._longest = math.ceil(min(self._budget / MS, LONGEST * 1000))
        # In a continuous spread, a longer rung always saves a sliver of an attempt.
        self._digits = (3, 2) if model.rounding else (9, 9)
        self._races = np.array([]) if model.rounding else _answers(model)[0]
        self._timeouts, self._exhaustive = _timeouts(models, self._longest)
        if slo.budget is not None:
            self._timeouts = _distinct(np.append(self._timeouts, self._longest))

    def best(self, goal: Goal, ceiling: float = math.inf) -> Ladder | None:
        """The best ladder that meets the SLO in at most `ceiling` attempts per call."""
        # A budget gives a use to rungs that let no particular answer through.
        refine, thinned = not self._exhaustive or self._slo.budget is not None, False
        found: list[Found] = []
        stems = np.zeros((1, 0))
        for length in range(1, MAX_RUNGS + 1):
            score = self._score(self._grown(stems))
            if length > 1 or not self._hedge:
                found = sorted([*found, self._top(score, goal, ceiling)])
            met = found[0] if found and found[0].meets else None
            if met and goal == "any":
                return met.ladder
            if length == MAX_RUNGS:
                break
            stems, left_out = self._stems(score, goal, ceiling, met)
            thinned |= left_out
            if len(stems) == 0:
                break
        if refine or (thinned and not met):
            found = sorted(self._refined(start, goal, ceiling) for start in found[:2])
        return found[0].ladder if found and found[0].meets else None

    def _stems(
        self, score: Score, goal: Goal, ceiling: float, met: Found | None
    ) -> tuple[Floats, bool]:
        """The ladders to give another rung, and whether some were left out to save time."""
        length = score.ladders.shape[1]
        alive = (score.failing > 0) | (length == 1 and self._hedge)
        # A hedge that follows a failure can end the call sooner, so it can mend a percentile.
        if not (self._hedge and self._table.failure_times.size):
            alive &= score.late == 0
        alive &= self._may_beat(score, goal, ceiling, met)
        growth = 3 if self._table.backoff or self._table.failure_times.size else 1.5
        choices = len(self._timeouts) * (length + 1 if self._hedge else 1)
        width = max(int(EFFORT / (score.work * growth * choices)), 2)
        on_time = alive & (score.late == 0)
        stems = _varied(
            score, np.flatnonzero(on_time if on_time.sum() > width * 8 else alive), width * 8
        )
        if len(stems) == 0:
            return stems, False
        # The attempts per call do not depend on the last rung, so any will do to learn them.
        probe = self._score(np.column_stack([stems, np.full(len(stems), self._timeouts[-1])]))
        probe = probe._replace(ladders=stems)
        cheap = np.flatnonzero(self._may_beat(probe, goal, ceiling, met))
        return _varied(probe, cheap, width), alive.sum() > len(stems) or len(cheap) > width

    def _may_beat(self, score: Score, goal: Goal, ceiling: float, met: Found | None) -> Flags:
        """Further rungs only add to every cost, so a ladder must be ahead of `met` already."""
        ahead, level = np.zeros(len(score.ladders), bool), score.attempts <= ceiling
        if met is None:
            return level
        for costs, to_beat in zip(self._costs(score, goal), met.key[1:], strict=True):
            ahead |= level & (costs < to_beat)
            level &= costs == to_beat
        return ahead

    def single(self) -> Ladder:
        """The timeout, and the number of attempts, that comes nearest with all rungs equal."""

        def best_of(timeouts: Floats, length: int) -> Found:
            return self._top(self._score(np.tile(timeouts, length)), "attempts", math.inf)

        best = min(best_of(self._timeouts[:, None], n) for n in range(1, MAX_RUNGS + 1))
        if not self._exhaustive:
            near = self._near(best.ladder[:1], np.geomspace(0.6, 1.6, 25)[:, None])
            best = min(best, best_of(near, len(best.ladder)))
        return best.ladder

    def attempts(self, ladder: Ladder) -> float:
        return float(self._score(np.array([ladder], float)).attempts[0])

    def rounded(self, ladder: Ladder, *, together: bool = False) -> Ladder:
        """Each rung at the roundest number nearby that costs nothing. Or all rungs `together`."""
        room = self._budget / MS - self._pauses(len(ladder))
        rungs = np.array(ladder, float)
        for which in [slice(None)] if together else range(len(ladder)):
            choices = _round_numbers(int(rungs[which].max()), self._longest)
            trials = np.tile(rungs, (len(choices), 1))
            trials[:, which] = np.c_[choices] if together else choices
            score = self._score(trials)
            # The last choice is the rung as it stands.
            free = (score.miss <= score.miss[-1]) & (score.attempts <= score.attempts[-1])
            free &= score.stressed <= score.stressed[-1]
            free &= (trials.sum(axis=1) <= room) | (rungs.sum() > room)
            rungs = trials[free.argmax()]
        return _ladder(rungs)

    def _grown(self, ladders: Floats) -> Floats:
        """Each ladder with each rung that may come next."""
        choices = np.tile(self._timeouts, (len(ladders), 1))
        if self._hedge:
            # Earlier attempts run on, so a rung may be what one of them still needs.
            ran = ladders[:, ::-1].cumsum(axis=1).T[0 if self._exhaustive else -1 :]
            choices = np.hstack([choices, *(choices - time[:, None] for time in ran)])
            choices = np.column_stack([np.maximum(choices, 1), np.ones(len(ladders))])
            choices.sort(axis=1)
        rows, columns = np.nonzero(np.diff(choices, axis=1, prepend=0))
        return np.column_stack([ladders[rows], choices[rows, columns]])

    def _score(self, ladders: Floats) -> Score:
        paths = walk(self._table, ladders * MS, self._budget, self._hedge)
        failing, *late = np.log1p(shortfalls(paths, self._slo).max(axis=2))
        attempts = sum(paths.reached) @ self._table.shares
        lateness = sum(late, 0 * failing)
        if self._hedge:  # A last attempt with no time to answer is no hedge.
            failing = failing + (ladders[:, -1] < self._timeouts[0])
        if ladders.shape[1] > 1:  # onbudget.toml refuses a first rung that uses up the total.
            failing = failing + (ladders[:, 0] * MS >= self._budget)
        failing = failing + self._racing(ladders)
        return Score(
            ladders,
            np.where(failing + lateness > 0, np.round(failing + lateness, 6) + EPSILON, 0),
            lateness,
            attempts[:, 0].round(self._digits[0]),
            attempts[:, -1].round(self._digits[1]),
            failing,
            paths.work / len(ladders),
        )

    def _racing(self, ladders: Floats) -> Floats:
        """Whether an answer comes so shortly before a limit that real sockets would lose it."""
        spans = [ladders]
        if self._hedge:
            spans = [ladders[:, first:].cumsum(axis=1) for first in range(ladders.shape[1])]
        limits = np.hstack(spans)
        close = self._races.searchsorted(limits, "right")
        close -= self._races.searchsorted(limits - SLACK * 1000, "right")
        return np.asarray(close.any(axis=1), float)

    def _pauses(self, length: int) -> float:
        return float(sum(self._table.pauses(n)[-1] for n in range(2, length + 1))) / MS

    def _costs(self, score: Score, goal: Goal) -> list[Floats]:
        worst = score.ladders.sum(axis=1) + self._pauses(score.ladders.shape[1])
        if goal == "worst case":
            return [worst, score.attempts]
        # Of equals, one that is just as cheap under stress has no cliff hidden in its headroom.
        return [score.attempts, score.stressed, worst]

    def _top(self, score: Score, goal: Goal, ceiling: float) -> Found:
        keys = [
            score.miss + 10 * np.maximum(score.attempts - ceiling, 0),
            *self._costs(score, goal),
        ]
        first = np.lexsort(keys[::-1])[0]
        return Found(tuple(float(key[first]) for key in keys), _ladder(score.ladders[first]))

    def _refined(self, best: Found, goal: Goal, ceiling: float) -> Found:
        random, count = np.random.default_rng(0), 12
        for step in _STEPS:
            if goal == "any" and best.meets:
                break
            shape = (count, len(best.ladder))
            moves = random.normal(0, step, shape) * (random.random(shape) < 0.6)
            score = self._score(self._near(best.ladder, np.exp(moves)))
            best = min(best, self._top(score, goal, ceiling))
            count = int(np.clip(EFFORT / len(_STEPS) / score.work, 12, 40 * len(best.ladder)))
        return best

    def _near(self, ladder: Ladder, factors: Floats) -> Floats:
        return np.clip(np.round(factors * ladder), 1, self._longest)


def _ladder(rungs: Floats) -> Ladder:
    return tuple(int(rung) for rung in rungs)


def _distinct(values: Floats) -> Floats:
    values = np.sort(values)
    return values[np.diff(values, prepend=-np.inf) > 0]


def _answers(model: Model) -> tuple[Floats, Floats]:
    """The milliseconds at which answers come, in order, and the chance of each."""
    times = np.concatenate([kind.seconds for kind in model.kinds])
    chances = np.concatenate([kind.chances * kind.share for kind in model.kinds])
    answer = np.concatenate([kind.endings != Ending.RETRIED for kind in model.kinds])
    order = np.flatnonzero(answer & (chances > 0) & np.isfinite(times))
    order = order[times[order].argsort()]
    return microseconds(times[order]) / MS, chances[order]


def _timeouts(models: Sequence[Model], longest: int) -> tuple[Floats, bool]:
    """The timeouts worth trying, and whether they are all that there are."""
    times, chances = _answers(models[0])
    enough = [np.ceil(times + SLACK * 1000)]
    enough += [np.floor(_answers(model)[0]) + 1 for model in models[1:]]
    every = _distinct(np.minimum(np.concatenate(enough), longest))
    if len(every) == 0:
        return np.array([float(min(longest, 1000))]), True
    if len(every) <= _TIMEOUTS and not models[0].rounding:
        return every, True
    # Spread them evenly over three scales at once: the time, the share of answers that is let
    # through, and the nines of that share. A hump of answers then gets a timeout just past it.
    times, chances = _answers(models[-1])
    every = np.minimum(np.floor(times) + 1, longest)
    share = chances.cumsum() / chances.sum()
    bulk = slice(share.searchsorted(0.02), share.searchsorted(1 - 1e-7) + 1)
    every, share = every[bulk], share[bulk]
    scales = [np.log(every), share, -np.log(np.maximum(1 - share, 1e-5))]
    along = sum((scale - scale[0]) / max(scale[-1] - scale[0], EPSILON) for scale in scales)
    picks = np.searchsorted(along, np.linspace(0, np.max(along), _TIMEOUTS))
    return _distinct(every[picks]), False


def _varied(score: Score, alive: Ints, width: int) -> Floats:
    """At most `width` ladders: among those of like length in time, the cheapest and the surest."""
    if len(alive) > width:
        spans = (np.log(score.ladders[alive].sum(axis=1)) * min(width / 16, 8)).astype(np.int64)
        places = []
        for keys in ((score.miss, score.attempts), (score.attempts, score.miss)):
            order = np.lexsort((keys[1][alive], keys[0][alive], spans))
            place = np.arange(len(alive)) - spans[order].searchsorted(spans[order])
            places.append(place[order.argsort()])
        alive = alive[np.lexsort((score.miss[alive], np.minimum(*places)))[:width]]
    return score.ladders[alive]


def _round_numbers(rung: int, longest: int) -> list[int]:
    """Numbers within a tenth and 5 ms of `rung`, the roundest first and `rung` itself last."""
    steps = [digit * 10**power for power in range(6, -1, -1) for digit in (5, 1)]
    near = [step * side(rung / step) for step in steps for side in (math.floor, math.ceil)]
    near = [number for number in near if abs(number - rung) <= rung / 10 + 5]
    return [*(number for number in dict.fromkeys(near) if 0 < number <= longest), rung]
