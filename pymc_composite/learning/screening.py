"""Decide which clues get weights of their own, so that risk turns only where the data show it.

With shape clues, the log odds between two classes are a sum of three parts:

- the shape clues, each monotone in its column unless a turn is significant;
- the shared conditional clues, which at one common weight are a linear discriminant;
- bell curves with a scale for each class: the numeric columns' own clues, and the conditional clues
  by class. The ratio of two such curves turns back in a tail, whatever the data do there.

So the shared clues are given one weight between them, and the bell curves get any only if they
clearly lower the held-out loss.
"""

from enum import IntEnum

import numpy as np

from pymc_composite._pymc.progress import silent
from pymc_composite.pooling.learning.cases import Cases, row_chunks
from pymc_composite.pooling.learning.cross_entropy import CrossEntropy
from pymc_composite.pooling.learning.minimise import PenalisedLoss, minimise

# The bell curves must take this share off the loss. They must also take off so many nats, or so
# large a share that the classes are all but separated and no clue could gain that many.
LEAST_SHARE, LEAST_NATS, LARGE_SHARE = 0.01, 2.0, 0.05


class Kind(IntEnum):
    """The kinds of clue. The penalty pulls the weights of each kind together."""

    NUMBER = 0
    CATEGORY = 1
    SHARED = 2
    BY_CLASS = 3
    SHAPE = 4
    PAIR = 5
    CHOSEN = 6  # a numeric column whose family the user named


def weight_groups(
    values: np.ndarray, kinds: np.ndarray, truth: np.ndarray, counts: np.ndarray, tie: bool
) -> np.ndarray:
    """Find which of the weights to be learned each clue gets, or -1 for none.

    `values` are the held-out scores. With `tie`, the shared conditional clues get the same one.
    """
    kept, curved = _tells_classes_apart(values), np.isin(kinds, [Kind.NUMBER, Kind.BY_CLASS])
    if not kept.any():
        return np.arange(len(kinds))
    if curved.any() and (kept & ~curved).any():
        kept &= ~curved | _curves_help(values, kinds, curved, truth, counts)
    first = np.where(
        tie & (kinds == Kind.SHARED), np.argmax(kinds == Kind.SHARED), range(len(kept))
    )
    groups = np.full(len(kinds), -1)
    groups[kept] = np.unique(first[kept], return_inverse=True)[1]
    return groups


def sum_groups_in_place(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Sum the scores of each group, into the memory of `values`, which `empty_scores` made."""
    by_class, count = values.transpose(0, 2, 1), groups.max() + 1
    cases, classes, _ = by_class.shape
    out = by_class.reshape(-1)[: cases * classes * count].reshape(cases, classes, count)
    first = np.unique(groups, return_index=True)[1][-count:]
    tied = np.flatnonzero(np.bincount(groups[groups >= 0]) > 1)
    for rows in row_chunks(*values.shape):
        sums = by_class[rows].take(first, axis=2)
        for group in tied:
            sums[..., group] = np.nansum(by_class[rows].compress(groups == group, axis=2), axis=2)
        out[rows] = sums  # which ends no later than the rows that were read
    return out.transpose(0, 2, 1)


def _tells_classes_apart(values: np.ndarray) -> np.ndarray:
    """Flag the clues that ever do. Any other would get the weight of its kind, on no evidence."""
    found = np.zeros(values.shape[1], dtype=bool)
    for rows in row_chunks(*values.shape):
        found[~found] = (np.ptp(values[rows, ~found], axis=2) > 0).any(axis=0)
    return found


def _curves_help(
    values: np.ndarray, kinds: np.ndarray, curved: np.ndarray, truth: np.ndarray, counts: np.ndarray
) -> bool:
    """Compare the pools with and without them, at one weight for each kind."""
    members = (kinds[:, None] == np.unique(kinds)).astype(float)
    sums = np.concatenate(
        [
            np.nan_to_num(values[rows].transpose(0, 2, 1)) @ members
            for rows in row_chunks(*values.shape)
        ]
    ).transpose(0, 2, 1)
    without, with_curves = (
        _least_loss(Cases(np.ascontiguousarray(scores), truth, counts, None, None))
        for scores in (sums[:, curved @ members == 0], sums)
    )
    bar = max(LEAST_SHARE * without, min(LEAST_NATS, LARGE_SHARE * without))
    return without - with_curves > bar


def _least_loss(cases: Cases) -> float:
    with np.errstate(divide="ignore"):
        entropy = CrossEntropy(cases, None, np.log(cases.totals / cases.totals.sum()))
    objective = PenalisedLoss(entropy, cases.counts, ridge=1.0, lasso=0.0, unit_sum=False)
    return objective(minimise(objective, silent, fine=False))[0] * cases.counts.sum()
