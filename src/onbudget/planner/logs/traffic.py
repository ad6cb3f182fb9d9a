"""Latency files as columns of numbers, and the plain figures that they show."""

import math
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onbudget.errors import ConfigError
from onbudget.planner.logs.parsing.log_file import Reading, open_source
from onbudget.planner.logs.parsing.records import listed
from onbudget.planner.logs.parsing.row import CUT, FAILED, LEFT, UNITS, Row
from onbudget.planner.logs.readers import attempts, prometheus
from onbudget.planner.logs.readers.formats import reader_for
from onbudget.planner.logs.routes import Routes, is_vague, route_name

MAX_ROWS = 50_000_000
LONGEST_MS = 30 * 86_400_000
"""Past this a number is no duration. Most likely it is a time of day, or in another unit."""

ROW = np.dtype(
    [
        ("ms", "f8"),
        ("time", "f8"),
        ("key", "i8"),  # Zero if nothing ties the row to others.
        ("weight", "f8"),
        ("route", "i2"),
        ("outcome", "i1"),
        ("vague", "?"),  # Its key may be a label.
    ]
)
Rows: TypeAlias = NDArray[Any]


class Observed(NamedTuple):
    """Percentiles are nearest-rank over all requests, failed ones too. A histogram has none."""

    requests: int
    failures: int
    p50_ms: float | None
    p95_ms: float | None
    max_ms: float | None


@dataclass(frozen=True, eq=False)
class Traffic:
    """A row with no duration is kept only if it failed: leaving it out would flatter the plan."""

    rows: Rows
    routes: Sequence[str]
    formats: Sequence[str]
    skipped: Mapping[str, int]

    @property
    def is_histogram(self) -> bool:
        return prometheus.NAME in self.formats

    @property
    def is_attempt_log(self) -> bool:
        return attempts.NAME in self.formats

    def observed(self, chosen: NDArray[np.bool_] | bool = True) -> Observed:
        timed = chosen & ~np.isnan(self.rows["ms"])
        ms, weight, outcome = (self.rows[name][timed] for name in ("ms", "weight", "outcome"))
        counts = round(weight.sum()), round(weight[(outcome == FAILED) | (outcome == CUT)].sum())
        if self.is_histogram or not len(ms):
            return Observed(*counts, None, None, None)
        ranks = [-(-len(ms) * rank // 100) - 1 for rank in (50, 95, 100)]
        ms.partition(ranks)
        return Observed(*counts, *(round(float(ms[rank]), 6) for rank in ranks))

    def route_sizes(self) -> dict[str, int]:
        """The number of requests on each route, the busiest first."""
        sizes = np.bincount(self.rows["route"], self.rows["weight"])
        return {
            self.routes[n]: round(sizes[n]) for n in (-sizes).argsort(kind="stable") if sizes[n]
        }

    def busiest(self, most: int) -> dict[str, Observed]:
        route = self.rows["route"].copy()
        names = islice(self.route_sizes(), most)
        return {name: self.observed(route == self.routes.index(name)) for name in names}

    def on_route(self, wanted: str) -> "Traffic":
        """`wanted` is a route as we list it, or any URL of it. Method and host may be left out."""
        first, _, rest = wanted.strip().partition(" ")
        method, url = (first, rest) if rest and first.isalpha() else ("", wanted)
        method, target = method.upper(), route_name("", url)
        names = list(self.route_sizes())

        def fits(name: str) -> bool:
            verb, _, place = name.partition(" ") if " " in name else ("", "", name)
            return method in ("", verb) and target in (place, "/" + place.partition("/")[2])

        found = [wanted] if wanted in names else list(filter(fits, names))
        if len(found) != 1:
            raise ConfigError(
                f"--route {wanted!r:.100} fits {len(found) or 'no'} routes. "
                f"Give one of {listed(found or names, 220)}."
            )
        rows = self.rows[self.rows["route"] == self.routes.index(found[0])]
        if np.isnan(rows["ms"]).all():
            raise ConfigError(f"No request on {found[0]} has a duration.")
        return replace(self, rows=rows)


def read_traffic(paths: Sequence[str], reading: Reading | None = None) -> Traffic:
    reading = reading or Reading()
    if reading.unit not in (None, *UNITS):
        raise ConfigError(f"--unit {reading.unit!r:.60} is not one of ns, us, ms and s.")
    # An array grows in place, where joining batches would need twice the memory.
    packed, routes = array("b"), Routes()
    formats: dict[str, None] = {}
    for path in paths:
        with open_source(path, reading) as source:
            if not source.first_lines and not any(line.strip() for line in source.lines()):
                if len(paths) == 1:
                    raise ConfigError("it is empty.")
                source.skip("empty files")  # As a log is, just after it was rotated.
                continue
            reader = reader_for(source)
            formats[reader.NAME] = None
            for batch in _batches(reader.rows(source)):
                packed.frombytes(_pack(batch, routes, reading).tobytes())
                if len(packed) > MAX_ROWS * ROW.itemsize:
                    raise ConfigError(f"that makes over the limit of {MAX_ROWS:,} requests.")
    skipped = {why: count for why, count in reading.skipped.most_common() if count}
    rows, names = np.frombuffer(packed, ROW), routes.final_names()
    rows["route"] = np.array(list(map(names.index, names)), np.int16)[rows["route"]]
    traffic = Traffic(rows, names, list(formats), skipped)
    _check(traffic, reading, ", ".join(paths[:3]))
    if not (traffic.is_histogram or traffic.is_attempt_log):
        _mark_cut_off(traffic.rows)
    return traffic


def _check(traffic: Traffic, reading: Reading, names: str) -> None:
    formats = " and ".join(traffic.formats) or "empty"
    if np.isnan(traffic.rows["ms"]).all():
        skipped = "".join(f" Skipped: {n:,} {why}." for why, n in traffic.skipped.items())
        raise ConfigError(
            f"{names}: found no request with a duration ({formats}).{skipped} "
            "Add how long each request took to the log's format."
        )
    if len(traffic.formats) > 1 and (traffic.is_histogram or traffic.is_attempt_log):
        raise ConfigError(
            f"These files are of kinds that do not add up: {formats}. Plan each alone."
        )
    for option in ("column", "unit"):
        if getattr(reading, option) and option not in reading.used:
            raise ConfigError(f"--{option} does not apply: the format ({formats}) fixes it.")
    if reading.key and not traffic.rows["key"].any():
        raise ConfigError(f"--key {reading.key}: no request has such a field ({formats}).")


def _mark_cut_off(rows: Rows) -> None:
    """A timeout that the log does not name still shows, as a pile of rows at the longest time."""
    ms, outcome = rows["ms"], rows["outcome"]
    longest = np.nanmax(ms)
    pile = ms >= 0.98 * longest
    if longest < 50 or not 10 <= pile.sum() < len(rows) / 2:
        return
    if (outcome[pile] == FAILED).mean() > 0.5:
        outcome[pile & (outcome == FAILED)] = CUT
    # With no sign of failure, the pile must stand where a spread of times breaks off.
    elif not outcome.any() and len(np.unique(shoulder := ms[~pile & (ms > 0.8 * longest)])) > 2:
        outcome[pile & (pile.sum() > len(shoulder))] = LEFT


def _batches(rows: Iterator[Row]) -> Iterator[list[Row]]:
    # Few enough that they are freed before the garbage collector looks at them.
    while batch := list(islice(rows, 512)):
        yield batch


def _pack(batch: list[Row], routes: Routes, reading: Reading) -> Rows:
    ms, outcomes, times, methods, urls, keys, weights = zip(*batch, strict=True)
    rows = np.zeros(len(batch), ROW)
    rows["ms"], rows["outcome"], rows["time"], rows["weight"] = ms, outcomes, times, weights
    rows["route"], methods, is_request, vague = zip(*routes.shapes(methods, urls), strict=True)
    if reading.key and reading.key != "url":
        rows["key"], rows["vague"] = list(map(_hash, keys)), list(map(is_vague, keys))
    elif not reading.key and any(keys):  # The reader knows which rows are one request.
        rows["key"] = list(map(_hash, keys))
    else:
        rows["key"] = list(map(hash, zip(methods, urls, strict=True)))
        # `--key url` is the user's word that each URL is one request, whatever it looks like.
        rows["key"] *= [bool(url.strip()) for url in urls] if reading.key else is_request
        rows["vague"] = False if reading.key else vague
    untimed = ~((rows["ms"] >= 0) & (rows["ms"] <= LONGEST_MS))
    failed = (rows["outcome"] == FAILED) | (rows["outcome"] == CUT)
    rows["ms"][untimed] = math.nan
    reading.skipped["with no duration"] += int((untimed & ~failed).sum())
    reading.skipped["failed with no duration (planned as lost)"] += int((untimed & failed).sum())
    return rows.compress(~untimed | failed)


def _hash(key: str) -> int:
    return 0 if (key := key.strip()) in ("", "-", "null") else hash(key)
