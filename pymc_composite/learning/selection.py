"""Choices that need no optimiser: the null, and each hypothesis's most informative clue."""

import numpy as np

from pymc_composite.learning.cases import Cases


def broadest_hypothesis(cases: Cases) -> int:
    """Give the hypothesis under which all the cases together are likeliest.

    Every ratio has the null below it, so the null should find no case surprising. Labels play no
    part, even in a tie, which goes to the hypothesis whose first case comes first.
    """
    gaps, total = np.zeros((2, len(cases.names)))
    for values, _, counts in cases.chunks():
        if np.isfinite(sums := np.einsum("ijk->ik", values, dtype=float)).all():
            total += counts @ sums
            continue
        finite = np.isfinite(values)
        gaps += (~finite).sum(axis=(0, 1))
        total += counts @ np.where(finite.all(axis=2, keepdims=True), values, 0.0).sum(1, float)
    eligible = (cases.totals > 0) & (gaps == gaps[cases.totals > 0].min())
    tied = eligible & np.isclose(total, total[eligible].max(), rtol=1e-10, atol=0)
    return int(cases.truth[np.argmax(tied[cases.truth] & (cases.counts > 0))])


def most_informative_clues(cases: Cases, null: int, usable: np.ndarray) -> np.ndarray:
    """Put weight 1 on the clue with the largest mean log ratio in a hypothesis's own cases.

    That mean estimates the clue's Kullback-Leibler divergence from the null. A missing clue adds 0.
    """
    divergence = np.zeros(usable.shape[::-1])
    for values, truth, counts in cases.chunks():
        with np.errstate(invalid="ignore"):
            ratio = values[np.arange(len(truth)), :, truth] - values[:, :, null]
        np.add.at(divergence, truth, counts[:, None] * np.where(np.isfinite(ratio), ratio, 0.0))
    best = np.where(usable, divergence.T, -np.inf).argmax(axis=0)
    return (np.arange(len(usable))[:, None] == best).astype(float)
