"""The conditional normal density of each site given its neighbours, with its gradient and draws.

Let K be the covariance matrix of one conditioning set and r its residuals, with the site itself
last. Factor K = LLᵀ, and let u = L⁻ᵀe for the last unit vector e. Then t = u·r is the standardised
residual, and the log density is log(u·e) - t²/2 plus a constant. Its gradient in r is -tu, and in K
the symmetric part of wuᵀ, where w = (t² - 1)u/2 + tv and v solves the neighbours' own system for
their residuals.

The Numba kernels come first, and treat one block of sets at a time with `cholesky.py`. The PyTensor
operations that wrap them follow, each with a plain form for JAX and for second derivatives.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from pymc_composite._numerics.elementary import LOG_PEAK, quick_log
from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import KernelOp, is_connected
from pymc_composite.likelihoods.fields.cholesky import (
    LEAST_SHARE,
    add_slopes,
    factor,
    solve_for_neighbours,
)

# Draws add this share to each variance, for a site may lie on another or be all but fixed by them.
JITTER = 1e-10


@vectorised
def terms_and_gradients(
    by_pair: np.ndarray,
    variances: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
) -> tuple:
    """Compute the terms, and the gradient of their weighted sum in the first three arguments.

    `residuals` and `weights` have the shape (replicate, cell). A term of weight 0 is given as 0.
    """
    by_pair, variances = np.ascontiguousarray(by_pair), np.ascontiguousarray(variances)
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    blocks, size, lanes = sets.shape
    terms, in_residuals = np.zeros(residuals.shape), np.zeros(residuals.shape)
    in_pairs, in_variances = np.zeros(1 + len(by_pair)), np.zeros(1 + len(variances))
    lower, inverse = np.empty(entries.shape[1:]), np.empty((size, lanes))
    u, r = np.empty((size, lanes)), np.empty((size, lanes))
    weight, t = np.empty(lanes), np.empty(lanes)
    for block in range(blocks):
        cells, pairs = all_sets[block], all_entries[block]
        is_singular = factor(by_pair, variances, cells, pairs, lower, inverse, u)
        w, excess = np.zeros((size, lanes)), np.zeros(lanes)
        for row in range(len(residuals)):
            for x in range(lanes):
                own, t[x] = cells[size - 1, x], 0.0
                weight[x] = weights[row, own] if own >= 0 else 0.0
                if is_singular[x] and weight[x] != 0:
                    terms[row, own], weight[x] = -np.inf, 0.0
            for i in range(size):
                for x in range(lanes):
                    is_read = cells[i, x] >= 0 and weight[x] != 0
                    r[i, x] = residuals[row, np.uint32(cells[i, x])] if is_read else 0.0
                for x in range(lanes):
                    t[x] += u[i, x] * r[i, x]
            for x in range(lanes):
                if weight[x] != 0:
                    level = LOG_PEAK + quick_log(u[size - 1, x])
                    terms[row, cells[size - 1, x]] = level - t[x] * t[x] / 2
                    excess[x] += weight[x] * (t[x] * t[x] - 1) / 2
                    t[x] *= weight[x]
            for i in range(size):
                for x in range(lanes):
                    w[i, x] += t[x] * r[i, x]
                for x in range(lanes):
                    if cells[i, x] >= 0 and weight[x] != 0:
                        in_residuals[row, np.uint32(cells[i, x])] -= t[x] * u[i, x]
        # One solve serves all the replicates.
        solve_for_neighbours(lower, inverse, w)
        for i in range(size):
            for x in range(lanes):
                w[i, x] += excess[x] * u[i, x]
        add_slopes(w, u, cells, pairs, in_pairs, in_variances)
    return terms, in_pairs[1:], in_variances[1:], in_residuals


@vectorised
def reweighted_gradients(
    by_pair: np.ndarray,
    variances: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    factors: np.ndarray,
    in_pairs: np.ndarray,
    in_variances: np.ndarray,
    in_residuals: np.ndarray,
) -> tuple:
    """Compute the gradients for weights × `factors`, by rescaling if all factors are equal."""
    common, is_common = np.nan, True
    for row in range(weights.shape[0]):
        for cell in range(weights.shape[1]):
            if weights[row, cell] != 0:
                common = factors[row, cell] if np.isnan(common) and is_common else common
                is_common &= factors[row, cell] == common
    if is_common:
        return common * in_pairs, common * in_variances, common * in_residuals
    return terms_and_gradients(by_pair, variances, residuals, weights * factors, sets, entries)[1:]


@vectorised
def drawn_in_order(
    by_pair: np.ndarray,
    variances: np.ndarray,
    values: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    order: np.ndarray,
) -> tuple:
    """Turn the standard normal `values` in each set's own cell into draws. Keep the others."""
    by_pair, jittered = np.ascontiguousarray(by_pair), variances * (1 + JITTER)
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    blocks, size, lanes = sets.shape
    lower, inverse, u = (
        np.empty(entries.shape[1:]),
        np.empty((size, lanes)),
        np.empty((size, lanes)),
    )
    rows, cells = np.empty((blocks * lanes, size)), np.empty((blocks * lanes, size), np.int32)
    for block in range(blocks):
        is_singular = factor(
            by_pair, jittered, all_sets[block], all_entries[block], lower, inverse, u
        )
        for x in range(lanes):
            for i in range(size):
                rows[block * lanes + x, i] = np.nan if is_singular[x] else u[i, x]
                cells[block * lanes + x, i] = all_sets[block, i, x]
    drawn = values.copy()
    for field in drawn:
        for at in order:
            own = cells[at, size - 1]
            for i in range(size - 1):
                if cells[at, i] >= 0:
                    field[own] -= rows[at, i] * field[cells[at, i]]
            field[own] /= rows[at, size - 1]
    return (drawn,)


class VecchiaTerms(KernelOp):
    """The conditional log densities, and the gradient of their sum. Its weights are 0 or 1."""

    kernel = terms_and_gradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of the terms and of the gradients."""
        return [inputs[2], *inputs[:3]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Compute the terms and the gradients with PyTensor's own operations."""
        terms = _plain_terms(*inputs)
        return [terms, *pt.grad(terms.sum(), inputs[:3])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Reuse the gradients that were computed with the terms."""
        if any(map(is_connected, cotangents[1:])):
            return super().pullback(inputs, outputs, cotangents)
        derivatives = VecchiaGradients()(*inputs, cotangents[0], *outputs[1:])
        return [*derivatives, pt.zeros_like(inputs[3]), disconnected_type(), disconnected_type()]


class VecchiaGradients(KernelOp):
    """The gradient of any weighted sum of the terms."""

    kernel = reweighted_gradients

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shapes of the gradients."""
        return list(inputs[:3])

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Compute the gradients with PyTensor's own operations."""
        return pt.grad(None, inputs[:3], known_grads={_plain_terms(*inputs[:6]): inputs[6]})


class VecchiaDraws(KernelOp):
    """Whole fields from standard normal values."""

    kernel = drawn_in_order

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shape of the fields."""
        return [inputs[2]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Draw one site after another."""
        by_pair, variances, values, sets, entries, order = inputs
        cells, u = _regressions(by_pair, variances * (1 + JITTER), sets, entries)

        def step(own: Any, row: Any, fields: Any) -> pt.TensorVariable:
            return fields[:, own[-1]].set(
                (fields[:, own[-1]] - fields[:, own[:-1]] @ row[:-1]) / row[-1]
            )

        rows = [cells[order], u[order]]
        return [pytensor.scan(step, rows, outputs_info=values, return_updates=False)[-1]]


def _regressions(by_pair: Any, variances: Any, sets: Any, entries: Any) -> tuple[Any, Any]:
    """Return each set's cells and its vector u, as rows. Position -1 reads a padding value."""
    size = sets.type.shape[1]
    cells, pairs = (
        x.swapaxes(1, 2).reshape((sets.shape[0] * sets.shape[2], x.shape[1]))
        for x in (sets, entries)
    )
    below, diagonal = pt.join(0, by_pair, [0.0])[pairs], pt.join(0, variances, [1.0])[cells]
    places = np.diag(np.arange(size))
    places[np.tril_indices(size, -1)] = size + np.arange(size * (size - 1) // 2)
    lower = pt.linalg.cholesky(pt.join(1, diagonal, below)[:, np.maximum(places, places.T)])
    return cells, pt.linalg.solve_triangular(lower.mT, np.eye(size)[-1], lower=False, b_ndim=1)


def _plain_terms(*inputs: Any) -> pt.TensorVariable:
    by_pair, variances, residuals, weights, sets, entries = inputs
    cells, u = _regressions(by_pair, variances, sets, entries)
    own = cells[:, -1]
    counts = pt.neq(weights[:, own], 0) & (own >= 0)
    t = (pt.switch(counts[..., None] & (cells >= 0), residuals[:, cells], 0) * u).sum(axis=-1)
    is_sound = u[:, -1] ** -2 > LEAST_SHARE * variances[own]
    terms = pt.switch(is_sound, LOG_PEAK + pt.log(u[:, -1]) - t**2 / 2, -np.inf)
    return pt.zeros_like(residuals)[:, own].inc(pt.switch(counts, terms, 0))
