"""Each training case's pooled scores under weights that were learned without it.

Weights fit the noise of their own cases, so those cases look better separated than new ones will.
Refitting without each is approximated by one Newton step from the optimum. With X the case's log
ratios for the weights that are not at a bound, p its probabilities, y its label as an indicator,
a its weight in the loss, and H the Hessian of the penalised loss, its scores s become

    s + Q (I - a W Q)⁻¹ a (p - y),    where Q = X H⁻¹ Xᵀ and W = diag(p) - p pᵀ.

The step is exact for a quadratic loss, needs no folds and no seed, and reads the cases three times.
"""

from collections.abc import Iterator

import numpy as np
from scipy import linalg

from pymc_composite.learning.cases import row_chunks
from pymc_composite.learning.cross_entropy import TOKEN_WEIGHT, CrossEntropy
from pymc_composite.learning.sweep import RULED_OUT
from pymc_composite.pooling.arrays import log_posterior, pooled_log_likelihood

# For each hypothesis, the positions among the free weights of those in its score, and their ratios.
type Design = list[tuple[np.ndarray, np.ndarray]]


def held_out_scores(
    entropy: CrossEntropy, weights: np.ndarray, ridge: float, unit_sum: bool, own_share: np.ndarray
) -> np.ndarray:
    """Approximate the left-out log-likelihoods by (case, hypothesis), which hold no prior.

    `own_share` is the part of each case's count that is left out: 1, unless it stands for several.
    Cases that do not count get NaN.
    """
    cases, count = entropy.cases, len(entropy.cases.names)
    clues, columns = np.nonzero(weights.reshape(len(weights), -1) > TOKEN_WEIGHT)
    hessian, scores = ridge * np.eye(len(clues)), _scores(entropy, weights)
    for rows, p, design in _by_chunk(entropy, scores, clues, columns):
        mean, root = np.zeros((len(rows), len(clues))), np.sqrt(cases.counts[rows, None])
        for j, (at, ratios) in enumerate(design):
            scaled = root * np.sqrt(p[:, [j]]) * ratios
            hessian[np.ix_(at, at)] += scaled.T @ scaled
            mean[:, at] += root * p[:, [j]] * ratios
        hessian -= mean.T @ mean
    inverse = _inverse(hessian, columns if unit_sum else None)

    for rows, p, design in _by_chunk(entropy, scores, clues, columns):
        q = np.empty((len(rows), count, count))
        for j, (at, ratios) in enumerate(design):
            solved = ratios @ inverse[at]
            for k, (other_at, other) in enumerate(design):
                q[:, j, k] = np.einsum("ij,ij->i", solved[:, other_at], other)
        a = (cases.counts * own_share)[rows, None, None]
        curvature = p[:, :, None] * (np.eye(count) - p[:, None, :])
        residual = (p - np.eye(count)[cases.truth[rows]])[:, :, None]
        # Without a ridge, a case that alone informs a weight has a leverage of exactly 1.
        damped = (1 + 1e-9) * np.eye(count) - a * curvature @ q
        scores[rows] += (q @ np.linalg.solve(damped, a * residual))[:, :, 0]
    return scores


def _scores(entropy: CrossEntropy, weights: np.ndarray) -> np.ndarray:
    """Pool the cases that count, as `pool` would."""
    cases, null = entropy.cases, entropy.null or 0
    counted, clues = np.flatnonzero(cases.counts), range(len(weights))
    scores = np.full((len(cases.truth), len(cases.names)), np.nan)
    for chunk in row_chunks(len(counted), *cases.values.shape[1:]):
        rows = counted[chunk]
        scores[rows] = pooled_log_likelihood(cases.values[rows], weights, null, clues, cases.names)
    return scores


def _by_chunk(
    entropy: CrossEntropy, scores: np.ndarray, clues: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, Design]]:
    """Yield the positions, probabilities and design of the cases that count."""
    cases, null = entropy.cases, entropy.null
    counted, count = np.flatnonzero(cases.counts), len(cases.names)
    if null is None:
        used = [np.arange(len(clues))] * count
    else:
        used = [np.flatnonzero(columns + (columns >= null) == j) for j in range(count)]
    for chunk in row_chunks(len(counted), max(cases.values.shape[1:]), count):
        rows = counted[chunk]
        values = cases.values[rows]
        log_prior = entropy.log_prior if entropy.log_prior.ndim == 1 else entropy.log_prior[rows]
        reference = values[np.arange(len(rows)), :, cases.truth[rows] if null is None else null]
        p, design = np.exp(log_posterior(scores[rows], log_prior)), []
        for j, at in enumerate(used):
            with np.errstate(invalid="ignore"):
                ratios = values[:, clues[at], j] - reference[:, clues[at]]
            # A missing clue adds nothing, and a small step moves no verdict that is certain.
            matters = (abs(ratios) < RULED_OUT) & (p[:, [j]] > 0) & (p[:, [j]] < 1)
            design.append((at, np.where(matters, ratios, 0.0)))
        yield rows, p, design


def _inverse(hessian: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
    """Invert the Hessian, for steps that keep the sum of each of the `columns`, if any."""
    if not len(hessian):
        return hessian
    if columns is None:
        return linalg.pinvh(hessian)
    free = linalg.null_space((np.unique(columns)[:, None] == columns).astype(float))
    return free @ _inverse(free.T @ hessian @ free, None) @ free.T
