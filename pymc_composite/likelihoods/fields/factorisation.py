"""The conditional normal density of each site given its neighbours, with its gradient and draws.

Let K be the covariance matrix of one conditioning set and r its residuals, with the site itself
last. Factor K = LLᵀ, and let u = L⁻ᵀe for the last unit vector e. Then t = u·r is the standardised
residual, and the log density is log(u·e) - t²/2 plus a constant. Its gradient in r is -tu, and in K
the symmetric part of wuᵀ, where w = (t² - 1)u/2 + tv and v solves the neighbours' own system for
their residuals.

A latent field needs the regressions themselves: the weights b of a site's neighbours and its
conditional variance d, where u = (-b, 1)/√d. Given the slopes b̄ and d̄ of some function of these,
its gradient in K is the symmetric part of w(-b, 1)ᵀ, where w = v + d̄(-b, 1) and v solves the
neighbours' own system for b̄.

The Numba kernels come first. Their innermost loops run over the sets of a block (its lanes), so
that the processor treats several at once. The PyTensor operations that wrap them follow, each with
a plain form for JAX and for second derivatives.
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

# A conditional variance below this share of the whole is mostly rounding error.
LEAST_SHARE = 1e-13
# Draws add this share to each variance, for a site may lie on another or be all but fixed by them.
JITTER = 1e-10


@vectorised
def _factor(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    lower: np.ndarray,
    u: np.ndarray,
) -> np.ndarray:
    """Fill in one block's L, with its diagonal inverted, and u. Flag the singular lanes."""
    size, lanes = sets.shape
    is_singular, total = np.zeros(lanes, dtype=np.bool_), np.empty(lanes)
    for i in range(size):
        start = i * (i - 1) // 2
        for j in range(i + 1):
            if j < i:
                for x in range(lanes):
                    pair = entries[start + j, x]
                    total[x] = by_pair[np.uint32(pair)] if pair >= 0 else 0.0
            else:
                for x in range(lanes):
                    total[x] = variances[np.uint32(sets[i, x])] if sets[i, x] >= 0 else 1.0
                    u[i, x] = total[x]
            ours, theirs = lower[i], lower[j]
            for k in range(0, j - 2, 3):
                for x in range(lanes):
                    total[x] -= (
                        ours[k, x] * theirs[k, x]
                        + ours[k + 1, x] * theirs[k + 1, x]
                        + ours[k + 2, x] * theirs[k + 2, x]
                    )
            for k in range(j - j % 3, j):
                for x in range(lanes):
                    total[x] -= ours[k, x] * theirs[k, x]
            if j < i:
                for x in range(lanes):
                    ours[j, x] = total[x] * theirs[j, x]
            else:
                for x in range(lanes):
                    is_sound = total[x] > LEAST_SHARE * abs(u[i, x])
                    is_singular[x] |= not is_sound
                    ours[i, x] = 1 / np.sqrt(total[x]) if is_sound else 0.0
    u[:] = 0.0
    u[size - 1] = 1.0
    _solve_transposed(lower, u, size)
    return is_singular


@vectorised
def _solve(lower: np.ndarray, b: np.ndarray, size: int) -> None:
    for i in range(size):
        row, own = lower[i], b[i]
        for k in range(i):
            for x in range(len(own)):
                own[x] -= row[k, x] * b[k, x]
        for x in range(len(own)):
            own[x] *= row[i, x]


@vectorised
def _solve_transposed(lower: np.ndarray, b: np.ndarray, size: int) -> None:
    for i in range(size - 1, -1, -1):
        row, own = lower[i], b[i]
        for x in range(len(own)):
            own[x] *= row[i, x]
        for k in range(i):
            other = b[k]
            for x in range(len(own)):
                other[x] -= row[k, x] * own[x]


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
    in_pairs, in_variances = np.zeros(len(by_pair)), np.zeros(len(variances))
    lower, u, r = np.empty((size, size, lanes)), np.empty((size, lanes)), np.empty((size, lanes))
    weight, t = np.empty(lanes), np.empty(lanes)
    for block in range(blocks):
        cells, pairs = all_sets[block], all_entries[block]
        is_singular = _factor(by_pair, variances, cells, pairs, lower, u)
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
        w[size - 1] = 0.0
        _solve(lower, w, size - 1)
        _solve_transposed(lower, w, size - 1)
        for i in range(size):
            for x in range(lanes):
                w[i, x] += excess[x] * u[i, x]
            for x in range(lanes):
                if cells[i, x] >= 0:
                    in_variances[np.uint32(cells[i, x])] += w[i, x] * u[i, x]
            for j in range(i):
                own_pairs = pairs[i * (i - 1) // 2 + j]
                for x in range(lanes):
                    t[x] = w[i, x] * u[j, x] + w[j, x] * u[i, x]
                for x in range(lanes):
                    if own_pairs[x] >= 0:
                        in_pairs[np.uint32(own_pairs[x])] += t[x]
    return terms, in_pairs, in_variances, in_residuals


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
    lower, u = np.empty((size, size, lanes)), np.empty((size, lanes))
    rows, cells = np.empty((blocks * lanes, size)), np.empty((blocks * lanes, size), np.int32)
    for block in range(blocks):
        is_singular = _factor(by_pair, jittered, all_sets[block], all_entries[block], lower, u)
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


@vectorised
def regressions(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    rows: np.ndarray,
) -> tuple:
    """Compute b and d, which are NaN for a singular set. `rows` gives each lane's row in them.

    The third result holds the neighbours' Cholesky factors, packed, for the gradient.
    """
    by_pair, variances = np.ascontiguousarray(by_pair), np.ascontiguousarray(variances)
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    blocks, size, lanes = sets.shape
    b, d = np.empty((len(variances), size - 1)), np.empty(len(variances))
    lower, u = np.empty((size, size, lanes)), np.empty((size, lanes))
    factors = np.empty(entries.shape)
    for block in range(blocks):
        is_singular = _factor(by_pair, variances, all_sets[block], all_entries[block], lower, u)
        for i in range(size - 1):
            for j in range(i + 1):
                packed, entry = factors[block, i * (i + 1) // 2 + j], lower[i, j]
                for x in range(lanes):
                    packed[x] = entry[x]
        for x in range(lanes):
            row = rows[block, x]
            if row >= 0:
                sd = np.nan if is_singular[x] else 1 / u[size - 1, x]
                d[row] = sd * sd
                for i in range(size - 1):
                    b[row, i] = -sd * u[i, x]
    return b, d, factors


@vectorised
def regression_gradients(
    by_pair: np.ndarray,
    variances: np.ndarray,
    sets: np.ndarray,
    entries: np.ndarray,
    rows: np.ndarray,
    b: np.ndarray,
    d: np.ndarray,
    factors: np.ndarray,
    in_b: np.ndarray,
    in_d: np.ndarray,
) -> tuple:
    """Carry slopes in b and d back to `by_pair` and `variances`."""
    all_sets, all_entries = np.ascontiguousarray(sets), np.ascontiguousarray(entries)
    all_factors, (blocks, size, lanes) = np.ascontiguousarray(factors), sets.shape
    in_pairs, in_variances = np.zeros(len(by_pair)), np.zeros(len(variances))
    lower, t, w = np.empty((size, size, lanes)), np.ones((size, lanes)), np.empty((size, lanes))
    slope, both = np.empty(lanes), np.empty(lanes)
    for block in range(blocks):
        cells, pairs = all_sets[block], all_entries[block]
        for i in range(size - 1):
            for j in range(i + 1):
                packed, entry = all_factors[block, i * (i + 1) // 2 + j], lower[i, j]
                for x in range(lanes):
                    entry[x] = packed[x]
        for x in range(lanes):
            row = max(rows[block, x], 0)  # an empty lane has no cell or pair to add to
            slope[x], w[size - 1, x] = in_d[row], 0.0
            for i in range(size - 1):
                t[i, x], w[i, x] = -b[row, i], in_b[row, i]
        _solve(lower, w, size - 1)
        _solve_transposed(lower, w, size - 1)
        for i in range(size):
            for x in range(lanes):
                w[i, x] += slope[x] * t[i, x]
            for x in range(lanes):
                if cells[i, x] >= 0:
                    in_variances[np.uint32(cells[i, x])] += w[i, x] * t[i, x]
            for j in range(i):
                own_pairs = pairs[i * (i - 1) // 2 + j]
                for x in range(lanes):
                    both[x] = w[i, x] * t[j, x] + w[j, x] * t[i, x]
                for x in range(lanes):
                    if own_pairs[x] >= 0:
                        in_pairs[np.uint32(own_pairs[x])] += both[x]
    return in_pairs, in_variances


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
