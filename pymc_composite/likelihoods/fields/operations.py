"""The kernels of `factorisation` as PyTensor operations, each with a plain form for JAX."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Variable

from pymc_composite._pymc.kernel_op import KernelOp, is_connected
from pymc_composite.likelihoods.fields import factorisation


class VecchiaTerms(KernelOp):
    """The conditional log densities, and the slopes of their sum. Its weights are 0 or 1."""

    kernel = factorisation.terms_and_slopes

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Give the shapes of the terms and of the slopes."""
        return [inputs[2], *inputs[:3]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Give the terms and the slopes."""
        terms = _plain_terms(*inputs)
        return [terms, *pt.grad(terms.sum(), inputs[:3])]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Start from the slopes that are at hand."""
        if any(map(is_connected, cotangents[1:])):
            return super().pullback(inputs, outputs, cotangents)
        slopes = VecchiaSlopes()(*inputs, cotangents[0], *outputs[1:])
        return [*slopes, pt.zeros_like(inputs[3]), disconnected_type(), disconnected_type()]


class VecchiaSlopes(KernelOp):
    """The slopes of any weighted sum of the terms."""

    kernel = factorisation.reweighted_slopes

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Give the shapes of the slopes."""
        return list(inputs[:3])

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Give them afresh."""
        return pt.grad(None, inputs[:3], known_grads={_plain_terms(*inputs[:6]): inputs[6]})


class VecchiaDraws(KernelOp):
    """Whole fields from standard normal values."""

    kernel = factorisation.drawn_in_order

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Give the shape of the fields."""
        return [inputs[2]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Draw one site after another."""
        by_pair, variances, values, sets, entries, order = inputs
        cells, u = _regressions(by_pair, variances * (1 + factorisation.JITTER), sets, entries)

        def step(own: Any, row: Any, fields: Any) -> pt.TensorVariable:
            return fields[:, own[-1]].set(
                (fields[:, own[-1]] - fields[:, own[:-1]] @ row[:-1]) / row[-1]
            )

        rows = [cells[order], u[order]]
        return [pytensor.scan(step, rows, outputs_info=values, return_updates=False)[-1]]


def _regressions(by_pair: Any, variances: Any, sets: Any, entries: Any) -> tuple[Any, Any]:
    """Give the cells of each set as a row, and its u. Position -1 reads a filling at the end."""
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
    is_sound = u[:, -1] ** -2 > factorisation.LEAST_SHARE * variances[own]
    terms = pt.switch(is_sound, factorisation.LOG_PEAK + pt.log(u[:, -1]) - t**2 / 2, -np.inf)
    return pt.zeros_like(residuals)[:, own].inc(pt.switch(counts, terms, 0))
