"""Cut columns into bins on the rank scale, deal cases to folds, and sample them.

None of this depends on the order of the rows or columns, on a column's unit or sign, or on whether
equal cases are repeated or counted.
"""

import numpy as np

MISSING = 255  # in place of a bin
MOST_BINS, LEAST_CASES = 32, 5
MOST_CATEGORIES = 64
# An edge lies this far from one value to the next. Halfway, a new value would often fall on it.
_BETWEEN = 0.4987
_ROUNDING = 1e-7


def orientation(values: np.ndarray, counts: np.ndarray) -> float:
    """Choose the sign under which standard scores are skewed to the right."""
    return -1.0 if np.nansum(counts * values * values * values) < -_ROUNDING else 1.0


def rank_edges(values: np.ndarray, counts: np.ndarray, least: float) -> np.ndarray:
    """Find edges that give bins of about equal counts, none with under `least` cases.

    A value that would fill a bin, such as a point mass at 0, gets one to itself and leaves the
    others their number of bins. The outermost bins are halved twice more, since risk often changes
    fastest there.
    """
    seen = ~np.isnan(values)
    values, counts = values[seen], counts[seen]
    below = np.cumsum(counts if (counts == 1).all() else counts[np.argsort(values)])
    values = np.sort(values)
    ends = np.flatnonzero(np.diff(values) > _ROUNDING)
    if not len(ends):
        return np.zeros(0)
    total, below = below[-1], below[ends]
    masses = np.diff(np.r_[0, below, total])
    capped = np.cumsum(np.minimum(masses, masses[masses < total / 8].sum() / MOST_BINS + least))
    tails = np.array([0.25, 0.5]) / MOST_BINS
    levels = np.r_[tails, np.arange(1, MOST_BINS) / MOST_BINS, 1 - tails[::-1]]
    wanted = np.searchsorted(capped, levels * capped[-1] * (1 - _ROUNDING))
    heavy = np.flatnonzero(masses * (1 + _ROUNDING) >= total / MOST_BINS)
    cuts: list[int] = []
    last, least = 0.0, least - _ROUNDING
    for at in np.unique(np.r_[wanted, heavy, heavy - 1].clip(0, len(ends) - 1)):
        if below[at] - last >= least and total - below[at] >= least:
            cuts.append(int(ends[at]))
            last = below[at]
    lower = np.array(cuts, dtype=int)
    return values[lower] + _BETWEEN * (values[lower + 1] - values[lower])


def category_bins(cases: np.ndarray) -> np.ndarray:
    """Make a bin for each of the commonest categories, and one for all the others."""
    bar = np.sort(np.r_[cases, np.zeros(MOST_CATEGORIES)])[-MOST_CATEGORIES - 1]
    common = cases > bar
    return np.where(common, np.cumsum(common) - 1, common.sum())


def deal(
    key: np.ndarray, truth: np.ndarray, counts: np.ndarray, folds: int, used: int
) -> tuple[np.ndarray, np.ndarray]:
    """Deal each class's cases to the folds in turn, in the order of `key`.

    The result is each row's fold, and its count in the first `used` folds, by (fold, row). A row
    that counts several cases is spread over the folds, and rows with one key all take the fold of
    the first.
    """
    order = np.lexsort([key, truth])
    whole = bool((counts % 1 == 0).all())
    cases = counts[order] if whole else np.ones(len(order))
    start = np.cumsum(cases) - cases
    start -= start[np.searchsorted(truth[order], truth[order])]
    turn = np.arange(used)[:, None]
    shares = np.ceil((start + cases - turn) / folds) - np.ceil((start - turn) / folds)
    is_new = np.r_[True, (np.diff(truth[order]) != 0) | (np.diff(key[order]) > _ROUNDING**1.5)]
    first = start[is_new][np.cumsum(is_new) - 1] if whole else start
    back = np.argsort(order)
    return (first % folds).astype(int)[back], shares[:, back] * (1 if whole else counts)


def sample_by_class(
    key: np.ndarray, truth: np.ndarray, counts: np.ndarray, quota: float
) -> tuple[np.ndarray, np.ndarray]:
    """Take about `quota` cases of each class, or all of a smaller one, evenly along the `key`.

    The result is the rows, and how many cases each stands for.
    """
    order = np.lexsort([key, truth])
    totals = np.bincount(truth, counts)
    rate = (quota / np.maximum(totals, quota))[truth[order]]
    below = np.cumsum(counts[order]) - (np.cumsum(totals) - totals)[truth[order]]
    hits = np.floor(below * rate + 0.5) - np.floor((below - counts[order]) * rate + 0.5)
    weights = np.where(rate < 1, hits / rate, counts[order])[np.argsort(order)]
    return np.flatnonzero(weights), weights[weights > 0]
