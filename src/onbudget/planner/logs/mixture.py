"""Fit a mixture of kinds of request to the repeats in a log, by expectation-maximization.

There is one kind for each bin: the requests that never do better than that bin. The fit finds each
kind's share, and its chances of doing worse. It starts from "all slowness is sticky", and moves
only as far as the repeats require. With only pairs of attempts, a few hopeless requests look the
same as many unlucky ones. The fit assumes the first, which is worse for a third attempt.
"""

from typing import NamedTuple

import numpy as np

from onbudget.planner.confidence import Z2, upper_bound
from onbudget.planner.logs.binning import LatencyBins
from onbudget.planner.model import Floats, Ints

SAMPLE = 2000
"""About how many requests are sampled for the fit."""
ROUNDS = 150
TINY = 1e-300


class _Groups(NamedTuple):
    """A row for each sampled request. `requests` and `rows` count those that it represents."""

    seen: Floats
    """How often it ended in each bin."""
    outlasted: Floats
    """How often it was abandoned, by the first bin whose time it had not reached."""
    best: Ints
    requests: Floats
    rows: Floats


def fit(
    bins: LatencyBins, group: Ints, ended: Ints, waited: Floats | None
) -> tuple[Floats, Floats]:
    """The share of each kind and bin: a cautious estimate, and the most likely one.

    `group` numbers the requests from 0, with one entry for each row. If the rows are the attempts
    of calls, `waited` has their seconds, and those in the last bin are taken as lower bounds.
    """
    groups = _sample(bins, group, ended, waited)
    usual = groups.requests @ groups.seen + 1e-3
    usual[-1] += groups.requests @ groups.outlasted.sum(axis=1) * 10
    leak = np.triu(np.tile(usual / usual.sum(), (len(bins), 1)))
    chances = np.eye(len(bins)) + 0.02 * leak
    shares = np.bincount(groups.best, groups.requests, len(bins)).astype(float) + 1e-3
    sizes = groups.seen.sum(axis=1)
    if waited is None and groups.rows[sizes >= 4].sum() > groups.rows.sum() / 2:
        # Many repeats can show requests that are quick at best, but slow more often than others.
        tails = leak[np.unique((leak[0].cumsum()).searchsorted([0.0, 0.6, 0.85, 0.95, 0.99]))]
        chances = np.vstack([chances, tails / tails.sum(axis=1, keepdims=True) + leak[0]])
        shares = np.append(shares, np.full(len(tails), shares.sum() / 1000))
    chances /= chances.sum(axis=1, keepdims=True)

    weights = groups.rows if waited is None else groups.requests
    belongs, shares, chances = _maximize(bins, groups, shares, chances, unanswered=0)
    likely = (weights @ belongs / weights.sum())[:, None] * chances
    boost = _cautious_weights(groups, len(bins))
    # We are uncertain about requests that were not seen, and those are not the busiest ones.
    uncertain = np.minimum(weights, groups.requests * np.median(weights / groups.requests))
    shares += shares.sum() * 1e-4
    chances[: len(bins)] += 1e-3 * np.eye(len(bins))
    boosted = groups._replace(requests=groups.requests * boost)
    belongs, _, chances = _maximize(bins, boosted, shares, chances, unanswered=Z2)
    weights = weights + (boost - 1) * uncertain
    return (weights @ belongs / weights.sum())[:, None] * chances, likely


def _cautious_weights(groups: _Groups, bins: int) -> Floats:
    """Weights that raise the share of requests that never beat each bin to its upper bound."""
    counts = np.bincount(groups.best, groups.requests, bins)
    filled = np.flatnonzero(counts)
    worse = upper_bound(counts[filled][::-1].cumsum()[::-1] / counts.sum(), counts.sum())
    factors = np.ones(bins)
    factors[filled] = -np.diff(worse, append=0) * counts.sum() / counts[filled]
    return factors[groups.best]


def _maximize(
    bins: LatencyBins, groups: _Groups, shares: Floats, chances: Floats, unanswered: float
) -> tuple[Floats, Floats, Floats]:
    """The chance that each request belongs to each kind, and the kinds' new shares and chances.

    `unanswered` is a number of extra attempts that we assume never end. Without them, two or
    three stalls that did finish would decide the result for all the abandoned attempts.
    """
    later = (bins.seconds[:, None] >= bins.seconds).astype(float)
    seen, outlasted, _, counts, _ = groups
    observations = np.hstack([seen, outlasted]) if outlasted.any() else seen
    for _ in range(ROUNDS):
        each = np.hstack([chances, chances @ later])[:, : observations.shape[1]] + TINY
        fits = observations @ np.log(each).T + np.log(shares + TINY)
        belongs = np.exp(np.maximum(fits - fits.max(axis=1, keepdims=True), -200))
        belongs /= belongs.sum(axis=1, keepdims=True)
        shares = counts @ belongs
        totals = (belongs * counts[:, None]).T @ observations
        ended, unfinished = totals[:, : len(bins)], (totals / each)[:, len(bins) :]
        if unfinished.size:
            ended = ended + chances * (unfinished @ later.T)
            given_up = totals[:, len(bins) :].sum(axis=1)
            ended[:, -1] += unanswered * given_up / (given_up.sum() + unanswered)
        ended = np.where(chances > 0, ended + 1e-30, 0)
        chances = ended / ended.sum(axis=1, keepdims=True)
    return belongs, shares, chances


def _sample(bins: LatencyBins, group: Ints, ended: Ints, waited: Floats | None) -> _Groups:
    """A sample that is stratified by best result, worst result and size, to keep rare cases."""
    sizes, never = np.bincount(group), len(bins) - 1
    column = ended
    if waited is not None:
        by_time = bins.seconds.argsort()
        reached = by_time[bins.seconds[by_time].searchsorted(np.nan_to_num(waited), "right")]
        column = np.where(ended == never, len(bins) + reached, ended)
    best, worst = np.full(len(sizes), never), np.zeros(len(sizes), np.int64)
    np.minimum.at(best, group, ended)
    np.maximum.at(worst, group, column)
    stratum = (best * 2 * len(bins) + worst) * 64 + np.ceil(np.log2(sizes)).astype(np.int64)
    order = np.lexsort((np.bincount(group, column**2) / sizes, stratum))
    _, first, of_stratum, members = np.unique(
        stratum[order], return_index=True, return_inverse=True, return_counts=True
    )
    share = np.maximum(members / len(sizes), np.bincount(of_stratum, sizes[order]) / len(group))
    places = np.minimum(np.ceil(share * SAMPLE), members).astype(np.int64)
    within = (np.arange(len(order)) - first[of_stratum]) * places[of_stratum] // members[of_stratum]
    representative = (places.cumsum() - places)[of_stratum] + within
    requests = np.bincount(representative)
    chosen = order[requests.cumsum() - (requests + 1) // 2]

    sample_row = np.full(len(sizes), -1)
    sample_row[chosen] = np.arange(len(chosen))
    kept = sample_row[group] >= 0
    observations = np.zeros((len(chosen), 2 * len(bins)))
    np.add.at(observations, (sample_row[group[kept]], column[kept]), 1)
    seen, outlasted = np.hsplit(observations, 2)
    rows = np.bincount(representative, sizes[order]).astype(float)
    return _Groups(seen, outlasted, best[chosen], requests.astype(float), rows)
