"""Regress each place of a latent field on its neighbours, with the gradient.

The regression has the weights b and the conditional variance d. With u as in `cholesky.py`,
u = (-b, 1)/√d. Given the slopes b̄ and d̄ of some function of these, its gradient in the set's
covariance matrix is the symmetric part of w(-b, 1)ᵀ, where w = v + d̄(-b, 1) and v solves the
neighbours' own system for b̄.
"""

import numpy as np

from pymc_composite._numerics.jit import vectorised
from pymc_composite.likelihoods.fields.cholesky import add_slopes, factor, solve_for_neighbours


@vectorised
def regressions(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    rows: np.ndarray,
) -> tuple:
    """Compute b and d, which are NaN for a singular set. `rows` gives each lane's row in them.

    The factors follow, for the gradient.
    """
    by_pair, variances = np.ascontiguousarray(by_pair), np.ascontiguousarray(variances)
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    blocks, size, lanes = sets.shape
    b, d = np.empty((len(variances), size - 1)), np.empty(len(variances))
    lower, inverse, u = np.empty(entries.shape), np.empty(sets.shape), np.empty((size, lanes))
    for block in range(blocks):
        cells, pairs = all_sets[block], all_entries[block]
        is_singular = factor(by_pair, variances, cells, pairs, lower[block], inverse[block], u)
        for x in range(lanes):
            row = rows[block, x]
            if row >= 0:
                sd = np.nan if is_singular[x] else 1 / u[size - 1, x]
                d[row] = sd * sd
                for i in range(size - 1):
                    b[row, i] = -sd * u[i, x]
    return b, d, lower, inverse


@vectorised
def regression_gradients(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    rows: np.ndarray,
    b: np.ndarray,
    d: np.ndarray,
    lower: np.ndarray,
    inverse: np.ndarray,
    in_b: np.ndarray,
    in_d: np.ndarray,
) -> tuple:
    """Carry slopes in b and d back to `by_pair` and `variances`."""
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    all_lower, all_inverse = np.ascontiguousarray(lower), np.ascontiguousarray(inverse)
    blocks, size, lanes = sets.shape
    in_pairs, in_variances = np.zeros(1 + len(by_pair)), np.zeros(1 + len(variances))
    t, w, slope = np.ones((size, lanes)), np.empty((size, lanes)), np.empty(lanes)
    for block in range(blocks):
        for x in range(lanes):
            row = max(rows[block, x], 0)  # an empty lane has no cell or pair to add to
            slope[x] = in_d[row]
            for i in range(size - 1):
                t[i, x], w[i, x] = -b[row, i], in_b[row, i]
        solve_for_neighbours(all_lower[block], all_inverse[block], w)
        for i in range(size):
            for x in range(lanes):
                w[i, x] += slope[x] * t[i, x]
        add_slopes(w, t, all_sets[block], all_entries[block], in_pairs, in_variances)
    return in_pairs[1:], in_variances[1:]
