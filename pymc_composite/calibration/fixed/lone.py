"""Find the directions in parameter space that one cluster alone informs.

In a basis where H is the identity, v is such a *lone* direction of cluster g if H_g v = v, for the
cluster's share H_g of H. The H_g themselves would take p² passes over the data, and this takes a
few passes for each lone direction:

1. Every cluster's score is 0 along v, so v lies in the null space of Σ s_g s_gᵀ. Most models have
   no such null space, and the search ends here.
2. With a different number t_g for each cluster, v is an eigenvector of Σ t_g H_g. That matrix is
   the Hessian of the likelihood with each cluster's terms multiplied by its t_g.
3. An eigenvector is kept if moving along it bends the terms of one cluster alone.

Where rows interact, as in Cox's likelihood, a cluster's own effect reaches the others' terms
through the risk sets. Their scores are then small and not 0, and the sandwich would still be far
too narrow. There, v is lone if it moves the log hazards of all the other clusters' rows alike.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from pymc_composite._data.labels import membership
from pymc_composite._density import Maximum, slopes_along
from pymc_composite.calibration.dependence import Dependence
from pymc_composite.calibration.leverage import NO_VARIANCE
from pymc_composite.calibration.units import Units

_ALONE = 1 - 1e-3  # one cluster's share of the curvature


def set_lone_aside(
    units: Units, dependence: Dependence, best: Maximum, size: int
) -> tuple[Maximum, int]:
    """Rotate the first `size` axes of the basis so that any lone ones come last among them.

    The second result is the number of the others, which the clusters can check.
    """
    groupings = dependence.groupings(len(units.scores(best).terms))
    searches = [_lone_directions]
    if units.likelihood.interacting:
        searches.append(_lone_among_interacting)
    lone = np.hstack([find(units, best, size, codes) for find in searches for codes in groupings])
    if not lone.size:
        return best, size
    # Crossed groupings can share a direction: all the firms' effects together, or all the years'.
    lone = linalg.orth(lone, rcond=1e-3)
    turn = np.hstack([linalg.null_space(lone.T), lone])
    basis = np.hstack([best.basis[:, :size] @ turn, best.basis[:, size:]])
    return replace(best, basis=basis), size - lone.shape[1]


def _lone_directions(units: Units, best: Maximum, size: int, codes: np.ndarray) -> np.ndarray:
    """Find those of one grouping, as columns in the first `size` axes of the basis."""
    found, member = units.scores(best), membership(codes)
    scores = member @ found.slopes[:, :size]
    variances, axes = np.linalg.eigh(scores.T @ scores)
    candidates = axes[:, variances < NO_VARIANCE * max(variances[-1], units.typical_weight)]
    if not candidates.size:
        return candidates
    at, moves, step = best.position, best.basis[:, :size] @ candidates, best.step
    marks = np.random.default_rng(0).permutation(member.shape[0])[codes] / member.shape[0]
    marked = -moves.T @ slopes_along(lambda x: units.weighted_gradient(x, marks), at, moves, step)
    turn = np.linalg.eigh(marked + marked.T)[1]

    def is_alone(move: np.ndarray) -> bool:
        bends = abs(member @ (2 * found.terms - units.terms(at + move) - units.terms(at - move)))
        return bends.max() > _ALONE * bends.sum()

    return candidates @ turn[:, list(map(is_alone, 100 * step * (moves @ turn).T))]


def _lone_among_interacting(
    units: Units, best: Maximum, size: int, codes: np.ndarray
) -> np.ndarray:
    """Find them as eigenvectors of each cluster's block of the separable terms' hat matrix."""
    at, basis, step = best.differences
    slopes = slopes_along(partial(units.terms, separable=True), at, basis[:, :size], step)
    names = np.repeat(list(units.counts), list(units.counts.values()))
    levels = names[:, None] == np.array(list(units.likelihood.interacting))
    design = np.hstack([slopes, levels]) * (units.scores(best).terms != 0)[:, None]
    rows, lengths, turn = np.linalg.svd(design, full_matrices=False)
    kept, found = lengths > 1e-9 * lengths[0], [np.empty((size, 0))]
    rows, to_axes = rows[:, kept], (turn[kept].T / lengths[kept])[:size]
    for code in np.flatnonzero(np.bincount(codes, (rows**2).sum(axis=1)) > _ALONE):
        shares, axes = np.linalg.eigh(rows[codes == code].T @ rows[codes == code])
        moves = to_axes @ axes[:, shares > _ALONE]
        found.append(moves / np.maximum(np.linalg.norm(moves, axis=0), 1e-300))
    return np.hstack(found)
