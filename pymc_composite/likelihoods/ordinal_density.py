"""Pairs of ordinal answers: their log probability and their draws.

The answers a and b have the probability P(τ_a < X ≤ τ_{a+1}, τ'_b < Y ≤ τ'_{b+1}), for correlated
normals X and Y and the thresholds τ and τ' of the two items.

If no parameter varies by replicate, each cell of each pair's table is computed once, and `Lookup`
reads the terms from those. Where only their sum is needed, a rewrite replaces it by
Σ count × log probability, so that the cost does not grow with the number of replicates.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import scalar
from pytensor.compile.mode import optdb
from pytensor.gradient import disconnected_type
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.rewriting.basic import node_rewriter
from pytensor.tensor.math import Sum

from pymc_composite._numerics.jit import vectorised
from pymc_composite._pymc.kernel_op import KernelOp
from pymc_composite._pymc.symbolic import fixed_value
from pymc_composite.likelihoods.bivariate_normal import FAR, LogRectangle
from pymc_composite.model.distributions import SitesRV, at_sites
from pymc_composite.model.weighted import gap_mark

_MISSING = gap_mark("int64")


class OrdinalPairRV(SitesRV):
    """Pairs of answers, given the pairs, the thresholds, the means by item and the correlations.

    Its `labels` are the items' names, or None, and the possible answers to each item.
    """

    name = "ordinal_pair"
    _print_name = ("OrdinalPair", "\\operatorname{OrdinalPair}")
    term_axes = 1

    @classmethod
    def draw(cls, rng: Any, replicates: Any, *parameters: Any) -> tuple[Any, pt.TensorVariable]:
        """Draw pairs of correlated normals, and count the thresholds below each value."""
        pairs, cuts, mu, corr = parameters
        size = (2, replicates, pairs.shape[0])
        rng, noise = pt.random.normal(size=size, rng=rng, return_next_rng=True)
        latent = noise[0], corr * noise[0] + pt.sqrt(1 - corr**2) * noise[1]
        answers = [
            ((at_sites(mu, pairs[:, end]) + x)[..., None] > cuts[pairs[:, end]]).sum(axis=-1)
            for end, x in enumerate(latent)
        ]
        return rng, pt.stack(answers, axis=-1).astype("int64")

    @classmethod
    def logp(cls, value: pt.TensorVariable, *parameters: Any) -> pt.TensorVariable:
        """Score each cell of each pair's table once, if nothing else varies by replicate."""
        pairs, cuts, mu, corr = parameters
        value, cut_count = pt.atleast_Nd(value, n=3), cuts.type.shape[1]
        data, ends = fixed_value(value), fixed_value(pairs)
        if data is None or ends is None or not (mu.broadcastable[0] and corr.broadcastable[0]):
            return _terms(value, pairs, cuts, mu, corr)
        # In two more places: a missing answer, and one that the item does not have.
        shape = len(ends), cut_count + 3, cut_count + 3
        places = np.where(data == _MISSING, -1, np.where(data < 0, cut_count + 1, data)) + 1
        places = np.moveaxis(places.clip(max=cut_count + 2), -1, 0)
        keys = np.ravel_multi_index((np.arange(len(ends)), *places), shape)
        is_seen = np.bincount(keys.ravel(), minlength=np.prod(shape)) > 0
        pair, *both = np.unravel_index(np.flatnonzero(is_seen), shape)
        answers = np.stack(both, axis=-1)[None] - 1
        answers = pt.constant(np.where(answers < 0, _MISSING, answers))
        table = _terms(answers, pt.constant(ends[pair]), cuts, mu, at_sites(corr, pair))[0]
        cells = (np.cumsum(is_seen) - 1)[keys].astype("int32")
        return Lookup()(pt.specify_shape(table, len(pair)), cells)


def _terms(value: Any, pairs: Any, cuts: Any, mu: Any, corr: Any) -> pt.TensorVariable:
    """Compute the log probability of answers of shape (replicate, pair, 2)."""
    items, cut_count = cuts.type.shape
    far = np.full((items, 1), FAR)
    # An answer that is out of range falls between the last two, which are equal.
    limits = pt.concatenate([-far, cuts, far, far], axis=1)
    is_disordered = (limits[:, 1:] < limits[:, :-1]).any(axis=1)
    limits = pt.switch(is_disordered[:, None], FAR, limits).ravel()
    answers = pt.switch((value < 0) | (value > cut_count), cut_count + 1, value)
    lower = pairs * (cut_count + 3) + answers
    sides = [
        limits[lower[..., end] + upper] - at_sites(mu, pairs[:, end])
        for end in (0, 1)
        for upper in (0, 1)
    ]
    is_missing = pt.eq(value[..., 0], _MISSING) | pt.eq(value[..., 1], _MISSING)
    return pt.switch(is_missing, 0, LogRectangle().of(*sides, corr))


@vectorised
def _look_up(table: np.ndarray, cells: np.ndarray) -> tuple[np.ndarray]:
    entries, places = np.ascontiguousarray(table), np.ascontiguousarray(cells).ravel()
    terms = np.empty(len(places))
    for i in range(len(places)):
        terms[i] = entries[np.uint32(places[i])]
    return (terms.reshape(cells.shape),)


class Lookup(KernelOp):
    """`table[cells]`, for a matrix of `cells` in which no two columns share an entry."""

    kernel = _look_up

    def make_node(self, *given: Any) -> Apply:
        """Apply the operation."""
        _register()
        return super().make_node(*given)

    def shapes(self, *inputs: Sequence[Any]) -> list[Sequence[Any]]:
        """Return the shape of the terms."""
        return [inputs[1]]

    def plain(self, *inputs: pt.TensorVariable) -> list[pt.TensorVariable]:
        """Read the terms by PyTensor's own indexing."""
        return [inputs[0][inputs[1]]]

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list[Variable]:
        """Add up the cotangents of each entry."""
        return [pt.zeros_like(inputs[0])[inputs[1]].inc(cotangents[0]), disconnected_type()]


@node_rewriter([Lookup])
def _sum_by_counts(graph: Any, node: Apply) -> dict[Variable, Variable] | None:
    """Replace a weighted sum of looked-up terms by the table's entries times their counts."""
    table, cells = node.inputs[0], fixed_value(node.inputs[1])
    terms = node.outputs[0]
    factors: list[Variable] = []
    while cells is not None and len(clients := graph.clients[terms]) == 1:
        user, place = clients[0]
        if isinstance(user.op, Sum) and not user.outputs[0].ndim:
            total = _counted(table, cells, factors)
            return None if total is None else {user.outputs[0]: total}
        more = _factors_of(user, place)
        if more is None or user.outputs[0].broadcastable != terms.broadcastable:
            break
        terms, factors = user.outputs[0], factors + more
    return None


def _factors_of(node: Apply, place: int) -> list[Variable] | None:
    """List the factors by which `node` multiplies one input, or None if it does anything else."""
    operation = getattr(node.op, "scalar_op", None)
    if isinstance(operation, scalar.Mul):
        return [x for i, x in enumerate(node.inputs) if i != place]
    if isinstance(operation, scalar.Switch) and place:
        other, is_on = fixed_value(node.inputs[3 - place]), pt.neq if place == 1 else pt.eq
        return None if other is None or other.any() else [is_on(node.inputs[0], 0)]
    return None


def _counted(table: Any, cells: np.ndarray, factors: list[Variable]) -> Variable | None:
    if (size := table.type.shape[0]) is None:
        return None
    by_term, by_entry, column = np.ones(cells.shape), [], np.zeros(size, dtype=int)
    column[cells] = np.arange(cells.shape[1])
    for factor in factors:
        if (value := fixed_value(factor)) is not None:
            by_term = by_term * value
        elif factor.broadcastable[0]:
            by_entry.append(factor[0] if factor.broadcastable[1] else factor[0, column])
        else:
            return None
    counts = pt.mul(np.bincount(cells.ravel(), by_term.ravel(), size), 1.0, *by_entry)
    return pt.switch(pt.eq(counts, 0), 0, counts * table).sum()


@functools.cache
def _register() -> None:
    """Register the rewrite at first use, in a group that samplers apply before any gradient."""
    optdb["stabilize"].register("pymc_composite_sum_by_counts", _sum_by_counts, "fast_run")
