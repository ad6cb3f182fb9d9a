"""Does trying again help? Two readings of the traffic, which differ where it does not say."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from onbudget.planner.model import SLACK, Floats, Ints, Model
from onbudget.planner.readers.row import ANSWERED, FAILED
from onbudget.planner.slo import LONGEST
from onbudget.planner.traffic.bins import STEP, Bins, bins_of
from onbudget.planner.traffic.confidence import Z2
from onbudget.planner.traffic.log import Rows, Traffic
from onbudget.planner.traffic.mixture import fit
from onbudget.planner.traffic.spells import in_spells

FINE_BINS, FITTED_BINS = 200, 28
FEWEST_REPEATS = 30
LABEL_ROWS, LABEL_SHARE = 50, 0.05
"""A key with no id in it is taken for a label if it has more rows than either."""

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Evidence:
    """In `cautious`, what is not shown to be transient is sticky. In `hopeful` it is transient.

    Args:
        calls: How many calls the readings rest on.
        longest: The longest that any request was waited for, in seconds.
        repeats: The rows that repeat an earlier request, and count as evidence.
        explained: The share of slow and failed requests of which the repeats say something.
        sticky: The share of slow and failed requests that would be so again, where that is known.
        in_spells, on_labels, cold: The rows that were set aside for each of those reasons.
    """

    cautious: Model
    hopeful: Model
    calls: int
    longest: float
    repeats: int = 0
    explained: float = 0.0
    sticky: float | None = None
    in_spells: int = 0
    on_labels: int = 0
    cold: int = 0


def weigh(traffic: Traffic, backoff: float = 0.0) -> Evidence:
    rows = traffic.rows
    if not np.isnan(rows["time"]).all() and not (np.diff(rows["time"]) >= 0).all():
        rows = rows[rows["time"].argsort(kind="stable")]
    waits = rows["ms"][rows["outcome"] != FAILED] / 1000
    longest = float(min(np.nanmax(np.append(waits, 0.001)), LONGEST))
    group, first = _grouped(rows["key"])
    sizes = np.bincount(group)[group]
    label = rows["vague"] & (sizes > min(LABEL_ROWS, max(LABEL_SHARE * len(rows), 1)))
    label &= rows["key"] != 0
    repeated = (sizes > 1) & (rows["key"] != 0) & ~label
    tied = traffic.is_attempt_log or _only_failures_repeat(rows, group, repeated)
    calls = round(rows["weight"][first if tied else slice(None)].sum())
    aside = {"on_labels": int(label.sum())}

    if (repeated & ~first).sum() >= FEWEST_REPEATS:
        bins = bins_of(rows, FITTED_BINS)
        if tied:
            cautious, likely = fit(bins, group, bins.of_row, rows["ms"] / 1000)
            unexplained, repeats = np.zeros(len(bins)), int((~first).sum())
        else:
            spell = _spells(rows, bins, group)
            cold = _cold(bins, repeated & ~spell, first)
            aside |= {"in_spells": int(spell.sum()), "cold": int(cold.sum())}
            usable = (rows["key"] != 0) & ~label & ~spell & ~cold
            repeated = usable & (np.bincount(group, usable)[group] > 1)
            group, first = _grouped(group[repeated])
            if (repeats := int((~first).sum())) >= FEWEST_REPEATS:
                cautious, likely = fit(bins, group, bins.of_row[repeated], None)
                covered = _covered(rows, bins, repeated, usable & ~repeated) / len(rows)
                scale = covered / np.maximum(fitted := likely.sum(axis=0), 1e-12) * (fitted > 1e-12)
                cautious, likely = cautious * scale, likely * scale
                unexplained = _histogram(bins, slice(None)) / len(rows) - likely.sum(axis=0)
        if repeats >= FEWEST_REPEATS:
            explained, sticky = _summary(bins, likely, unexplained)
            models = _models(bins, cautious, likely, unexplained, backoff)
            return Evidence(*models, calls, longest, repeats, explained, sticky, **aside)

    rows = rows[first] if tied else rows
    bins = bins_of(rows, FINE_BINS)
    shares = np.bincount(bins.of_row, rows["weight"], len(bins)) / rows["weight"].sum()
    nothing = np.zeros((0, len(bins)))
    return Evidence(*_models(bins, nothing, nothing, shares, backoff), calls, longest, **aside)


def _grouped(keys: Ints) -> tuple[Ints, Mask]:
    """Number the keys as they first appear, since hashes differ from run to run. And mark those."""
    _, firsts, group = np.unique(keys, return_index=True, return_inverse=True)
    first = np.zeros(len(keys), bool)
    first[firsts] = True
    return (first.cumsum() - 1)[firsts][group], first


def _only_failures_repeat(rows: Rows, group: Ints, repeated: Mask) -> bool:
    """Whether the repeats are a client's retries, which makes each key one call."""
    followed = repeated & ~_grouped(group[::-1])[1][::-1] if rows["outcome"].any() else None
    if followed is None or not followed.any() or not rows["key"].all():
        return False
    return bool(
        (rows["outcome"][followed] == ANSWERED).mean() < 0.02 < (rows["outcome"] == ANSWERED).mean()
    )


def _spells(rows: Rows, bins: Bins, group: Ints) -> Mask:
    # Repeats in a row are alike because they are one request, unless there is hardly another.
    fresh = np.ones(len(rows), bool)
    if group.max() >= 10:
        fresh[1:] = (group[1:] != group[:-1]) | (rows["key"][1:] == 0)
    # A log that is written as requests end closes with a run of slow ones, which is no spell.
    if not np.isnan(starts := rows["time"] - rows["ms"] / 1000).all():
        closing = rows["time"] > np.nanmax(starts) + 1e-3
        fresh &= ~closing | (closing.mean() > 0.05)
    spell = np.zeros(len(rows), bool)
    spell[fresh] = in_spells(bins.of_row[fresh], bins.seconds, bins.answers)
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
    return cold[bins.of_row] & first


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
    return seen + np.minimum(once, alike * once.sum()) * as_slow / (as_slow + Z2)


def _summary(bins: Bins, likely: Floats, unexplained: Floats) -> tuple[float, float | None]:
    shares = likely.sum(axis=0) + unexplained
    quick = bins.seconds[shares.cumsum().searchsorted(0.25)]
    bad = (bins.seconds > 2 * quick + SLACK) | (np.arange(len(bins)) >= bins.answers)
    if (known := likely[:, bad].sum()) < 1e-6:
        return (0.0 if shares[bad].sum() > 1e-6 else float(likely.sum())), None
    # Of two attempts at a request, the second is bad if the first was: by chance, or for good.
    twice = (likely[:, bad].sum(axis=1) ** 2 / np.maximum(likely.sum(axis=1), 1e-300)).sum()
    return min(float(known / shares[bad].sum()), 1.0), float(twice / known)


def _models(
    bins: Bins, cautious: Floats, likely: Floats, unexplained: Floats, backoff: float
) -> tuple[Model, Model]:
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

    unexplained = np.maximum(unexplained, 0)
    # If it is transient, it may strike any request.
    hopeful = likely + np.outer(likely.sum(axis=1) / (likely.sum() or 1), unexplained)
    return (
        model(np.vstack([cautious, np.diag(unexplained)])),
        model(hopeful if likely.sum() > 1e-6 else unexplained[None]),
    )
