"""The two ways to climb a ladder: one attempt after another, or hedged, side by side."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onbudget.planner.model import Floats, Ints
from onbudget.planner.outcome_table import Paths, Table, Walk


def walk(table: Table, ladders: Floats, budget: float, hedge: bool) -> Walk:
    return (_SideBySide if hedge else _InTurn)(table, ladders, budget)


class _Wait(NamedTuple):
    """A wait of `limit` from `start`, and the weight of each way in which it ends a call."""

    group: Ints
    start: Floats
    limit: Floats
    answer: Floats
    failure: Floats
    silence: Floats


class _InTurn(Walk):
    def __init__(self, table: Table, ladders: Floats, budget: float) -> None:
        self._waits: list[_Wait] = []
        super().__init__(table, ladders, budget)

    def _attempt(self, paths: Paths, rung: Floats, latest: Floats, pauses: Floats) -> Paths:
        table, (group, chance, now, _) = self.table, paths
        self.reached.append(self._sum(group, chance))
        at = table.by(group % table.size, rung - 1)
        room = self._room(now + rung, pauses)
        self.success += self._sum(group, chance * room * table.good[at])
        # With no room for another attempt, this one keeps the rest of the ladder's time. That
        # counts its early failures as ends, though they may leave room, so they are taken back.
        self._wait_out(paths.weighed(1 - room), latest[room < 1])
        self._waits.append(_Wait(group, now, rung, chance * room, chance * (room - 1), 0 * now))

        failed = self._failures(paths, rung)
        stuck = failed.weighed(1 - self._room(failed.now, pauses))
        nothing = 0 * stuck.now
        self._waits.append(_Wait(stuck.group, stuck.now, nothing, nothing, nothing, stuck.chance))

        silent = 1 - table.answered[at] - table.failed[at]
        cut = paths._replace(now=now + rung).weighed(silent)
        return self._after_pause(failed.plus(cut), pauses)

    def _last(self, paths: Paths, latest: Floats) -> None:
        self.reached.append(self._sum(paths.group, paths.chance))
        self._wait_out(paths, latest)

    def _wait_out(self, paths: Paths, latest: Floats) -> None:
        table, (group, chance, now, _) = self.table, paths
        at = table.by(group % table.size, latest - 1)
        self.success += self._sum(group, chance * table.good[at])
        silent = 1 - table.answered[at] - table.failed[at]
        self._waits.append(_Wait(group, now, latest, chance, chance, chance * silent))

    @cached_property
    def _all_waits(self) -> tuple[Ints, _Wait]:
        waits = _Wait(*map(np.concatenate, zip(*self._waits, strict=True)))
        return waits.group % self.table.size, waits

    def ended_by(self, time: Floats) -> Floats:
        table, (kind, waits) = self.table, self._all_waits
        waited = time[kind] - waits.start
        at = table.by(kind, np.minimum(waited, waits.limit - 1))
        ended = waits.answer * table.answered[at] + waits.failure * table.failed[at]
        return self._sum(waits.group, ended + waits.silence * (waited >= waits.limit))


class _Race(NamedTuple):
    """Paths on which no further attempt starts, with a column for each attempt that was left
    running. A path takes no notice of answers, which is what keeps its attempts independent."""

    paths: Paths
    early: Floats
    """The chance that the attempt fails before its rung, which belongs to other paths."""
    end: Floats


class _SideBySide(Walk):
    def __init__(self, table: Table, ladders: Floats, budget: float) -> None:
        self._races: list[_Race] = []
        super().__init__(table, ladders, budget)

    def _attempt(self, paths: Paths, rung: Floats, latest: Floats, pauses: Floats) -> Paths:
        self._count(paths)
        beside = self._started(paths)._replace(now=paths.now + rung)
        fits = self._fits(beside.now)
        self._finish(beside.only(~fits), (paths.now + latest)[~fits], rung[~fits])

        # The attempt's start rides along, since it sets the end if no other attempt follows.
        bounded = self.budget < np.inf
        failed = self._failures(self._started(paths) if bounded else paths, rung)
        step = paths.running.shape[1]
        gone = np.column_stack([failed.running[:, :step], np.full(len(failed.now), -1.0)])
        if bounded:
            blocked = 1 - self._room(failed.now, pauses)
            rest = self.ladders[failed.group // self.table.size, step:].sum(axis=1)
            end = np.minimum(failed.running[:, step] + rest, self.budget)[blocked > 0]
            self._finish(failed._replace(running=gone).weighed(blocked), end, 0 * end)
        return beside.only(fits).plus(self._after_pause(failed._replace(running=gone), pauses))

    def _last(self, paths: Paths, latest: Floats) -> None:
        self._count(paths)
        self._finish(self._started(paths), paths.now + latest, 0 * latest)

    def _started(self, paths: Paths) -> Paths:
        return paths._replace(running=np.column_stack([paths.running, paths.now]))

    def _rungs(self, paths: Paths) -> Floats:
        return self.ladders[paths.group // self.table.size, : paths.running.shape[1]]

    def _early(self, paths: Paths, rungs: Floats) -> Floats:
        at = self.table.by(paths.group[:, None] % self.table.size, rungs - 1)
        return np.asarray(self.table.failed[at])

    def _at(self, paths: Paths, time: Floats) -> Ints:
        return self.table.by(paths.group[:, None] % self.table.size, time - paths.running)

    def _all(self, paths: Paths, chances: Floats) -> Floats:
        """The chance of the path, and that what `chances` tells holds of each running attempt."""
        columns = np.where(paths.running < 0, 1, chances).T
        return np.asarray(math.prod(columns, start=paths.chance))

    def _count(self, paths: Paths) -> None:
        answered = self.table.answered[self._at(paths, paths.now[:, None] - 1)]
        unanswered = 1 - self._early(paths, self._rungs(paths)) - answered
        self.reached.append(self._sum(paths.group, self._all(paths, unanswered)))

    def _finish(self, paths: Paths, end: Floats, newest_rung: Floats) -> None:
        if len(end) == 0:
            return
        table, rungs = self.table, self._rungs(paths)
        rungs[:, -1] = newest_rung
        race = _Race(paths, early := self._early(paths, rungs), end)
        self._races.append(race)
        unanswered = 1 - early - table.answered[self._at(paths, end[:, None] - 1)]
        answered = self._all(paths, 1 - early) - self._all(paths, unanswered)
        self.success += self._sum(paths.group, answered - self._final_first(race))

    def _final_first(self, race: _Race) -> Floats:
        """The chance that the first answer is a failure which is not retried."""
        table, paths = self.table, race.paths
        kind, columns = paths.group % table.size, np.arange(paths.running.shape[1])
        lost = np.zeros(len(kind))
        for column, start in enumerate(paths.running.T):
            before = np.zeros(len(kind))
            for times in table.final_times[kind].T:
                times = np.minimum(times, race.end - 1 - start)
                upto = table.final[table.by(kind, times)]
                # Of two answers at one instant, the older attempt's is taken.
                rivals = self._at(paths, (start + times)[:, None] - (columns > column))
                chances = 1 - race.early - table.answered[rivals]
                chances[:, column] = upto - before
                lost += self._all(paths, chances) * (start >= 0)
                before = upto
        return lost

    def ended_by(self, time: Floats) -> Floats:
        table, ended = self.table, np.zeros_like(self.success)
        for paths, early, end in self._races:
            when = time[paths.group % table.size]
            at = self._at(paths, when[:, None])
            unanswered = self._all(paths, 1 - early - table.answered[at])
            all_failed = self._all(paths, np.maximum(table.failed[at] - early, 0))
            waiting = (unanswered - all_failed * (when >= paths.now)) * (when < end)
            ended += self._sum(paths.group, self._all(paths, 1 - early) - waiting)
        return ended
