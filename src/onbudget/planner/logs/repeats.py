"""Does trying again help? Two readings of the traffic, which differ where it does not say."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from onbudget.planner.confidence import Z2
from onbudget.planner.logs.binning import STEP, Bins, bins_of
from onbudget.planner.logs.incidents import in_spells
from onbudget.planner.logs.mixture import fit
from onbudget.planner.logs.parsing.row import ANSWERED, FAILED
from onbudget.planner.logs.traffic import Rows, Traffic
from onbudget.planner.model import SLACK, Floats, Ints, Model
from onbudget.planner.slo import LONGEST

FINE_BINS, FITTED_BINS = 200, 28
FEWEST_REPEATS = 30
LEAST_EXPLAINED = 0.1
LABEL_ROWS, LABEL_SHARE = 50, 0.05
"""A key with no id in it is taken for a label if it has more rows than either."""

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """In `cautious`, what is not shown to be transient is sticky. In `hopeful` it is transient.

    Args:
        calls: How many calls the readings rest on.
        longest: The longest that any request was waited for, in seconds.
        set_aside: How many rows are no evidence, as a "label", in a "spell" or while "cold".
        repeats: The rows that repeat an earlier request, and count as evidence.
        explained: The share of slow and failed requests of which the repeats say something.
        again: The chance that such a request is slow or fails on the next attempt too.
    """

    cautious: Model
    hopeful: Model
    calls: int
    longest: float
    set_aside: Mapping[str, int]
    repeats: int = 0
    explained: float = 0.0
    again: float | None = None


class _Fit(NamedTuple):
    """The share of all traffic in each kind and bin, and in each bin that no repeat explains."""

    bins: Bins
    cautious: Floats
    likely: Floats
    unexplained: Floats
    repeats: int


def analyze_repeats(traffic: Traffic, backoff: float = 0.0) -> Evidence:
    rows = traffic.rows
    if not np.isnan(rows["time"]).all() and not (np.diff(rows["time"]) >= 0).all():
        rows = rows.take(rows["time"].argsort(kind="stable"))
    waits = rows["ms"][rows["outcome"] != FAILED] / 1000
    longest = float(min(np.nanmax(np.append(waits, 0.001)), LONGEST))
    group, first = _grouped(rows["key"])
    sizes, keyed = np.bincount(group)[group], rows["key"] != 0
    label = keyed & rows["vague"] & (sizes > min(LABEL_ROWS, max(LABEL_SHARE * len(rows), 1)))
    keyed &= ~label
    aside = {"label": int(label.sum()) * (not traffic.is_histogram), "spell": 0, "cold": 0}
    tied = traffic.is_attempt_log or (keyed.all() and _only_failures_repeat(rows, group))
    calls = round(rows["weight"][first if tied else slice(None)].sum())

    found = None
    if (repeats := int((keyed & ~first).sum())) >= FEWEST_REPEATS:
        bins = bins_of(rows, FITTED_BINS)
        if tied:
            kinds = fit(bins, group, bins.of_row, rows["ms"] / 1000)
            found = _Fit(bins, *kinds, np.zeros(len(bins)), repeats)
        else:
            spell = _spells(rows, bins, group)
            cold = _cold(bins, keyed & (sizes > 1) & ~spell, first)
            aside |= {"spell": int(spell.sum()), "cold": int(cold.sum())}
            found = _from_repeats(rows, bins, group, keyed & ~spell & ~cold)
    if found and (summary := _summary(found))[0] >= LEAST_EXPLAINED:
        return Evidence(*_models(found, backoff), calls, longest, aside, found.repeats, *summary)

    rows = rows[first] if tied else rows
    bins = bins_of(rows, FINE_BINS)
    shares = np.bincount(bins.of_row, rows["weight"], len(bins)) / rows["weight"].sum()
    nothing = np.zeros((0, len(bins)))
    return Evidence(
        *_models(_Fit(bins, nothing, nothing, shares, 0), backoff), calls, longest, aside
    )


def _from_repeats(rows: Rows, bins: Bins, group: Ints, usable: Mask) -> _Fit | None:
    repeated = usable & (np.bincount(group, usable)[group] > 1)
    present = np.bincount(group, repeated) > 0
    if (repeats := int(repeated.sum() - present.sum())) < FEWEST_REPEATS:
        return None
    group = (present.cumsum() - 1)[group[repeated]]
    cautious, likely = fit(bins, group, bins.of_row[repeated], None)
    covered = _covered(rows, bins, repeated, usable & ~repeated) / len(rows)
    scale = covered / np.maximum(fitted := likely.sum(axis=0), 1e-12) * (fitted > 1e-12)
    unexplained = _histogram(bins, slice(None)) / len(rows) - fitted * scale
    return _Fit(bins, cautious * scale, likely * scale, np.maximum(unexplained, 0), repeats)


def _grouped(keys: Ints) -> tuple[Ints, Mask]:
    """Number the keys as they first appear, since hashes differ from run to run. And mark those."""
    _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
    first = np.zeros(len(keys), bool)
    first[firsts] = True
    return (first.cumsum() - 1)[firsts][group], first


def _only_failures_repeat(rows: Rows, group: Ints) -> bool:
    """Whether the repeats are a client's retries, which makes each key one call."""
    last = np.zeros(group.max() + 1, np.int64)
    np.maximum.at(last, group, np.arange(len(rows)))
    answered = rows["outcome"] == ANSWERED
    followed = len(rows) - len(last)
    return bool(answered.sum() - answered[last].sum() < 0.02 * followed and answered.mean() > 0.1)


def _spells(rows: Rows, bins: Bins, group: Ints) -> Mask:
    # Repeats in a row are alike because they are one request, unless there is hardly another.
    fresh = np.ones(len(rows), bool)
    if group.max() >= 10:
        fresh[1:] = (group[1:] != group[:-1]) | (rows["key"][1:] == 0)
    # A log that is written as requests end closes with a run of slow ones. That is no spell,
    # unless one leads into it. Times may be in whole seconds.
    starts = np.nan_to_num(rows["time"] - rows["ms"] / 1000)
    closing = int(rows["time"].searchsorted(np.floor(starts.max())))
    if closing < 0.85 * len(rows):
        closing = len(rows)
    fresh[closing:] = False
    spell = np.zeros(len(rows), bool)
    spell[fresh] = in_spells(bins.of_row[fresh], bins.seconds, bins.answers)
    spell[closing:] = spell[:closing][-16:].mean() > 0.25
    return spell


def _histogram(bins: Bins, chosen: Mask | slice) -> Floats:
    return np.bincount(bins.of_row[chosen], minlength=len(bins)).astype(float)


def _cold(bins: Bins, repeated: Mask, first: Mask) -> Mask:
    """First requests that were slower than repeats are. A cache does that, and a retry that
    follows an attempt which was cut short finds it still empty."""
    firsts, later = _histogram(bins, repeated & first), _histogram(bins, repeated & ~first)
    expected = (later + 1) * firsts.sum() / max(later.sum(), 1)
    cold = (firsts > 1.5 * expected + 4 * np.sqrt(expected) + 3) & (
        later.cumsum() > later.sum() / 2
    )
    return np.asarray(cold[bins.of_row] & first)


def _covered(rows: Rows, bins: Bins, repeated: Mask, single: Mask) -> Floats:
    """The rows in each bin that the repeats speak for.

    They speak for a request seen only once if it is on their route, as far as such requests are no
    more often slow than they are, and as far as enough of them were that slow.
    """
    route = rows["route"]
    known = np.bincount(route[repeated], minlength=route.max() + 1) >= 2 * FEWEST_REPEATS
    seen, once = _histogram(bins, repeated), _histogram(bins, single & known[route])
    alike = (seen + np.sqrt(Z2 * seen * (1 + seen.sum() / max(once.sum(), 1)))) / seen.sum()
    as_slow = seen[::-1].cumsum()[::-1]
    return np.asarray(seen + np.minimum(once, alike * once.sum()) * as_slow / (as_slow + Z2))


def _summary(found: _Fit) -> tuple[float, float | None]:
    bins, _, likely, unexplained, _ = found
    shares = likely.sum(axis=0) + unexplained
    quick = bins.seconds[shares.cumsum().searchsorted(0.25)]
    bad = (bins.seconds > 2 * quick + SLACK) | (np.arange(len(bins)) >= bins.answers)
    if (known := likely[:, bad].sum()) < 1e-6:
        return (0.0 if shares[bad].sum() > 1e-6 else float(likely.sum())), None
    twice = (likely[:, bad].sum(axis=1) ** 2 / np.maximum(likely.sum(axis=1), 1e-300)).sum()
    return min(float(known / shares[bad].sum()), 1.0), float(twice / known)


def _models(found: _Fit, backoff: float) -> tuple[Model, Model]:
    bins, cautious, likely, unexplained, _ = found

    def model(kinds: Floats) -> Model:
        kinds = kinds[kinds.sum(axis=1) > 1e-9]
        shares = kinds.sum(axis=1) / kinds.sum()
        chances = kinds / kinds.sum(axis=1, keepdims=True)
        usual, faultier = (
            [
                bins.kind(f"kind {n}", *kind)
                for n, kind in enumerate(zip(shares, each, strict=True), 1)
            ]
            for each in (chances, map(bins.faultier, chances))
        )
        return Model(usual, backoff, faultier, 0.0 if bins.exact else STEP)

    # If it is transient, it may strike any request.
    hopeful = likely + np.outer(likely.sum(axis=1) / (likely.sum() or 1), unexplained)
    return (
        model(np.vstack([cautious, np.diag(unexplained)])),
        model(hopeful if likely.sum() > 1e-6 else unexplained[None]),
    )
